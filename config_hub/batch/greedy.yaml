# litgen batch --config config_hub/batch/greedy.yaml --input questions.txt --output answers.jsonl
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
prompt_style: chat
temperature: 0
max_new_tokens: 128

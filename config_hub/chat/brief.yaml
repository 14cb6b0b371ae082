# litgen chat --config config_hub/chat/brief.yaml
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
sys_prompt: Answer in one or two sentences.
temperature: 0.3

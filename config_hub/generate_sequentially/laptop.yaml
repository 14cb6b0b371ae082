# litgen generate_sequentially --config config_hub/generate_sequentially/laptop.yaml
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
devices: cpu
prompt: What food do llamas eat?
max_new_tokens: 100
temperature: 0.3

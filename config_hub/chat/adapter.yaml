# Chat with one of two LoRA adapters that PEFT saved. `--adapter poems` picks the other.
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  sql: ~/adapters/sql
  poems: ~/adapters/poems
adapter: sql

# litgen serve --config config_hub/serve/adapters.yaml
# Requests choose `smol`, `sql` or `poems` as their model. The adapters are folders that PEFT saved.
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: smol
adapters:
  sql: ~/adapters/sql
  poems: ~/adapters/poems

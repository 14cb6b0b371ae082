"""The files from which a tokenizer and its chat templates are read."""

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "prompt_style.yaml",
)
BPE_FILES = ("vocab.json", "merges.txt")  # read only where there is no tokenizer.json

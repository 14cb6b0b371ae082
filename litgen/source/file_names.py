"""The names of the files in a checkpoint or an adapter."""

# A checkpoint that litgen saved.
MANIFEST = "litgen.json"
PART = "model-rank-{}-part-{}.safetensors"  # by rank and part, as in vLLM's sharded state

# LitGPT.
LITGPT_CONFIG = "model_config.yaml"
LITGPT_WEIGHTS = "lit_model.pth"
LITGPT_LORA_WEIGHTS = "lit_model.pth.lora"

# PEFT.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# The files that hold or list a model's weights, in order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    PART.format(0, 0),
    "model.tensors",
    "ds_inference_config.json",
)

CONFIG_FILES = ("config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json", LITGPT_CONFIG)

# Tokenizers and chat templates.
BPE_FILES = ("vocab.json", "merges.txt")
MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model")
VOCABULARY_FILES = ("tokenizer.json", *BPE_FILES, *MODEL_FILES)
MAIN_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "prompt_style.yaml",
)
TEMPLATE_FOLDER = "additional_chat_templates"  # one NAME.jinja for each named template
# These two are looked for by name, so that they are found on a server that cannot be listed.
KNOWN_TEMPLATES = (f"{TEMPLATE_FOLDER}/default.jinja", f"{TEMPLATE_FOLDER}/tool_use.jinja")
TOKENIZER_FILES = (*MAIN_TOKENIZER_FILES, "added_tokens.json", "chat_template.json", *KNOWN_TEMPLATES, *MODEL_FILES)

TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json", *CONFIG_FILES)


def is_template_file(file: str) -> bool:
    return file.endswith(".jinja") or file in ("chat_template.json", "prompt_style.yaml")


def is_vocabulary_file(file: str) -> bool:
    return file in VOCABULARY_FILES


def is_tokenizer_file(file: str) -> bool:
    return file in TOKENIZER_FILES or is_vocabulary_file(file) or is_template_file(file)

"""What transformers' tokenizer classes add to a `tokenizer.json`: default tokens, and where a space is prefixed.

Those classes also rebuild the rules that split text into words, and so lose any that are a model's own, such as
SmolLM2's for digits. The model was trained with them, so the file's rules stay.
"""

import json
from collections.abc import Mapping

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from litgen.source import Source

GENERIC = "PreTrainedTokenizerFast"  # it takes `tokenizer.json` as it is

_END_OF_TEXT = "<|endoftext|>"
_GPT2 = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT}
_QWEN = {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT}
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
DEFAULT_TOKENS = {
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": _GPT2 | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA
    | {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"},
    "GemmaTokenizer": {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
        "mask_token": "<mask>",
    },
    "CohereTokenizer": {
        "bos_token": "<BOS_TOKEN>",
        "eos_token": "<|END_OF_TURN_TOKEN|>",
        "unk_token": "<UNK>",
        "pad_token": "<PAD>",
        "cls_token": "<CLS>",
        "sep_token": "<SEP>",
        "mask_token": "<MASK_TOKEN>",
    },
}
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "CohereTokenizer")

# The class of a `model_type` whose files name none.
_MODEL_TYPES = {
    "GPT2Tokenizer": (
        "codegen", "dbrx", "emu3", "gpt2", "gpt_neo", "gptj", "jais2", "opt", "phi", "starcoder2",
    ),
    "GPTNeoXTokenizer": (
        "falcon_mamba", "gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv", "xlstm",
    ),
    "Qwen2Tokenizer": (
        "dots3_note", "moss_transcribe_diarize", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next",
    ),
    "Qwen3_5Tokenizer": (
        "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen4", "qwen4_exp", "qwen4_moe",
        "qwen4_moe_text", "qwen4_text",
    ),
    "GemmaTokenizer": (
        "gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "recurrent_gemma", "zaya",
    ),
    "CohereTokenizer": (
        "cohere", "cohere2",
    ),
}  # fmt: skip
# For these, transformers disregards the class that the files name.
_OVERRULING_TYPES = (
    "beam", "bigbird_pegasus", "ernie4_5", "ernie4_5_moe", "flex_olmo", "fuyu", "glm", "glm4", "glm4_moe",
    "glm4_moe_lite", "got_ocr2", "gpt_bigcode", "granite", "granitemoe", "granitemoehybrid", "granitemoeshared",
    "hyperclovax", "internlm3", "iquestcoder", "jamba", "kimi_linear", "llava", "llava_next", "mimo_v2_flash",
    "minicpm3", "minimax_m2", "ministral", "ministral3", "mistral", "mistral3", "mixtral", "modernbert-decoder",
    "nemotron", "olmo2", "olmo3", "olmo_hybrid", "persimmon", "phi3", "phimoe", "qwen2", "qwen3_5", "qwen3_5_moe",
    "qwen3_5_moe_text", "qwen4_exp", "stablelm", "xlm-roberta-xl",
)  # fmt: skip


def tokenizer_class(source: Source, settings: Mapping[str, object]) -> str:
    """Name the class that `AutoTokenizer` picks, given the settings in `tokenizer_config.json`."""
    config = source.settings("config.json")
    model_type = config.get("model_type")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    registered = next((name for name, types in _MODEL_TYPES.items() if model_type in types), GENERIC)
    if not declared or model_type in _OVERRULING_TYPES:
        return registered
    if declared == GENERIC:
        return GENERIC
    return str(declared).removesuffix("Fast")


def _steps(component: object, key: str) -> list[tuple[object, dict[str, object]]]:
    """List the steps of a normalizer or a pre-tokenizer, each with its settings."""
    if component is None:
        return []
    state = json.loads(component.__getstate__())  # type: ignore[arg-type]
    if state["type"] != "Sequence":
        return [(component, state)]
    return [(component[index], step) for index, step in enumerate(state[key])]  # type: ignore[index]


def _set_dummy_prefix(backend: Tokenizer, add_prefix_space: object, legacy: bool) -> None:
    """Put SentencePiece's dummy space at the start of a text, and with `legacy` after each special token too."""
    splitters = [state for _, state in _steps(backend.pre_tokenizer, "pretokenizers")]
    if any(state["type"] != "Metaspace" for state in splitters):
        return  # not SentencePiece's kind, whatever the class says
    has_prefix = any(state["prepend_scheme"] != "never" for state in splitters)
    other_normalizers = []
    for normalizer, state in _steps(backend.normalizer, "normalizers"):
        if state["type"] == "Prepend":
            has_prefix = True
        elif state != {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            other_normalizers.append(normalizer)
    if add_prefix_space is None and not has_prefix:
        return  # a model that was trained without one, as Yi was

    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space is False:
        scheme = "never"
    else:
        scheme = "always" if legacy else "first"
        decoding.append(decoders.Strip(content=" ", left=1))
    backend.normalizer = normalizers.Sequence(other_normalizers) if other_normalizers else None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)


def apply_class(backend: Tokenizer, name: str, settings: Mapping[str, object]) -> None:
    """Change `backend` as the class called `name` does for these settings."""
    add_prefix_space = settings.get("add_prefix_space")
    if name == "LlamaTokenizer":
        _set_dummy_prefix(backend, add_prefix_space, legacy=bool(settings.get("legacy")))
    elif name == "CodeLlamaTokenizer":
        _set_dummy_prefix(backend, add_prefix_space, legacy=False)
    elif name in _BYTE_LEVEL_CLASSES:
        for step, _ in _steps(backend.pre_tokenizer, "pretokenizers"):
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(add_prefix_space)
    if name == "GPTNeoXTokenizer" and not (settings.get("add_bos_token") or settings.get("add_eos_token")):
        backend.post_processor = None

"""Run a language model across the devices you have."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litgen.errors import LitgenError
    from litgen.generate.completion import Completion
    from litgen.generate.llm import LLM
    from litgen.generate.sequentially import sequential
    from litgen.model import GPT, Config
    from litgen.options import SamplingParams
    from litgen.text.tokenizer import Tokenizer

__all__ = ["GPT", "LLM", "Completion", "Config", "LitgenError", "SamplingParams", "Tokenizer", "sequential"]

# Imported on first use, so that `litgen -h` does not wait for PyTorch.
_HOMES = {
    "GPT": "model",
    "LLM": "generate.llm",
    "Completion": "generate.completion",
    "Config": "model",
    "LitgenError": "errors",
    "SamplingParams": "options",
    "Tokenizer": "text.tokenizer",
    "sequential": "generate.sequentially",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'litgen' has no attribute {name!r}")
    return getattr(importlib.import_module(f"litgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

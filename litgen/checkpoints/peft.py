"""A LoRA adapter as PEFT saves it. Every variant that we do not follow is refused by name."""

import math
import os
import re
from typing import Any

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

# Followed, or of no consequence once the adapter is trained. Any other setting must be off.
_UNDERSTOOD = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "modules_to_save", "fan_in_fan_out", "base_model_name_or_path", "revision",
    "auto_mapping", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "peft_version",
    "eva_config", "runtime_config", "ensure_weight_tying",
}  # fmt: skip
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),  # the others rewrite the base weights
}
_REPACKAGED = re.compile(r"^meta-|-(hf|unsloth|bnb|gptq|awq|fp8|quantized)\b.*")


class PeftAdapter:
    def __init__(self, checkpoint: str | os.PathLike[str]) -> None:
        self.source = source = Source(checkpoint)
        weights = next((file for file in ADAPTER_WEIGHTS if file in source), None)
        if ADAPTER_CONFIG not in source or weights is None:
            raise LitgenError(
                f"{source.name} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}."
            )
        self.name, self.files, self.settings = source.name, [ADAPTER_CONFIG, weights], source.settings(ADAPTER_CONFIG)
        for name, value in ({"peft_type": None} | self.settings).items():
            if value not in _CHOICES[name] if name in _CHOICES else value and name not in _UNDERSTOOD:
                raise LitgenError(f"The adapter {self.name} sets {name} to {value!r:.80}, which is not supported.")

    def tensors(self) -> dict[str, StoredTensor]:
        """By their names in transformers' model."""
        stored = open_tensors(self.source, self.files[1:])
        return {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}

    def _for_module(self, module: str, name: str, patterns: str) -> Any:
        overrides = (self.settings.get(patterns) or {}).items()
        try:
            found = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value = next(found, self.settings.get(name, 8))
        except re.error as error:
            raise LitgenError(
                f"The {patterns} of the adapter {self.name} is not a regular expression: {error}"
            ) from None
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise LitgenError(f"The {name} of the adapter {self.name} must be a number, not {value!r}.")
        return value

    def rank(self, module: str) -> int:
        return self._for_module(module, "r", "rank_pattern")

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self._for_module(module, "lora_alpha", "alpha_pattern") / (
            rank**0.5 if self.settings.get("use_rslora") else rank
        )

    def targets_in_every_block(self) -> list[str]:
        """The endings of the modules that it must have tensors for, as far as that is plain to see."""
        targets = self.settings.get("target_modules")
        is_narrowed = self.settings.get("layers_to_transform") is not None or self.settings.get("exclude_modules")
        return list(map(str, targets)) if isinstance(targets, list) and not is_narrowed else []

    def check_base(self, base: Source) -> None:
        """Models of one shape can be told apart only by name, and only Hub ids are names."""
        trained_on = str(self.settings.get("base_model_name_or_path"))
        names = {_REPACKAGED.sub("", name.rpartition("/")[2].lower()) for name in (trained_on, base.name)}
        if base.on_hub and re.fullmatch(r"\w[\w.-]*/[\w.-]+", trained_on) and len(names) > 1:
            raise LitgenError(
                f"The adapter {self.name} was trained on {trained_on}, not {base.name}. "
                f"If they are the same model, correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )

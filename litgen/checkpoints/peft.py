"""A LoRA adapter as PEFT saves it. Every variant that we do not follow is refused by name."""

import math
import re
import warnings
from typing import cast

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.names import strip_wrapper_prefixes
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

# Followed, or of no consequence once the adapter is trained.
_UNDERSTOOD = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "modules_to_save", "fan_in_fan_out", "base_model_name_or_path", "revision",
    "auto_mapping", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "peft_version",
    "eva_config", "runtime_config", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie",
    "trainable_token_indices", "loftq_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "training_config",
    "use_gradient_checkpointing", "use_cache",
}  # fmt: skip
# Any other setting that reads like one of PEFT's variants must be off. The rest is what training tools note down.
_VARIANT = re.compile(r"^use_|_config$|lora|variant|scal|rank|alpha|^layer|^target_")
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),  # the others rewrite the base weights
}
# PEFT drops the adapter's name when it saves, but a state dict that was saved by hand has it.
_ADAPTER_NAME = re.compile(r"(\.(?:lora_(?:embedding_)?[AB]|modules_to_save|trainable_tokens_delta))\.default\b")
_REPACKAGED = re.compile(r"^meta-|-(hf|unsloth|bnb|gptq|awq|fp8|gguf|quantized)\b.*")


class PeftAdapter:
    """The checked settings and the tensors of a LoRA adapter."""

    def __init__(self, source: Source) -> None:
        weights = source.adapter_weights
        if weights is None:
            raise LitgenError(
                f"{source.name} is not a PEFT adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}."
            )
        self.source = source
        self.name = source.name
        self.settings = source.settings(ADAPTER_CONFIG)
        self._weights = weights
        self._check_settings()

    def _check_settings(self) -> None:
        unknown = []
        for name, value in ({"peft_type": None} | self.settings).items():
            if name in _CHOICES:
                is_supported = value in _CHOICES[name]
            elif not value or name in _UNDERSTOOD:
                continue
            else:
                is_supported = not _VARIANT.search(name)
                unknown.append(name)
            if not is_supported:
                raise LitgenError(f"The adapter {self.name} sets {name} to {value!r:.80}, which is not supported.")
        if unknown:
            warnings.warn(
                f"The adapter {self.name} sets {', '.join(unknown)}, which PEFT does not define. It is passed over.",
                stacklevel=2,
            )

    def tensors(self) -> dict[str, StoredTensor]:
        """Return the adapter's tensors by their names in transformers' model."""
        tensors = {}
        for stored_name, tensor in open_tensors(self.source, [self._weights]).items():
            name = strip_wrapper_prefixes(stored_name).removeprefix("base_model.model.")
            tensors[_ADAPTER_NAME.sub(r"\1", name)] = tensor
        return tensors

    def has_own_copy(self, module: str) -> bool:
        """Tell whether a module was trained as a copy, which leaves a weight that is tied to it as it was."""
        if self.settings.get("ensure_weight_tying"):
            return False
        return module.endswith(tuple(map(str, self.settings.get("modules_to_save") or ())))

    def trained_tokens(self, module: str) -> list[int]:
        """List the rows of an embedding or head that `trainable_token_indices` replaces."""
        indices = self.settings.get("trainable_token_indices")
        if isinstance(indices, dict):
            # A tied head that is not listed shares the embedding's indices.
            matching = [rows for name, rows in indices.items() if module.endswith(name)]
            indices = next(iter(matching or indices.values()), None)
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise LitgenError(f"The adapter {self.name} has trained tokens, but no trainable_token_indices for them.")
        return indices

    def _for_module(self, module: str, name: str, patterns: str) -> float:
        """Return the setting `name`, or its override for this module in the setting `patterns`."""
        value = self.settings.get(name, 8)  # PEFT's default rank and alpha
        try:
            for pattern, override in (self.settings.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value = override
                    break
        except re.error as error:
            raise LitgenError(
                f"The {patterns} of the adapter {self.name} is not a regular expression: {error}"
            ) from None
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise LitgenError(f"The {name} of the adapter {self.name} must be a number, not {value!r}.")
        return value

    def rank(self, module: str) -> int:
        return cast(int, self._for_module(module, "r", "rank_pattern"))

    def scale(self, module: str) -> float:
        """Return the factor on a module's update."""
        rank = self.rank(module)
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        if self.settings.get("use_rslora"):
            return alpha / rank**0.5
        return alpha / rank

    def targets_in_every_block(self) -> list[str]:
        """List the endings of the modules that every block must have tensors for, where the settings show it."""
        targets = self.settings.get("target_modules")
        is_narrowed = self.settings.get("layers_to_transform") is not None or self.settings.get("exclude_modules")
        if is_narrowed or not isinstance(targets, list):
            return []
        return list(map(str, targets))

    def check_base(self, base: Source) -> None:
        """Refuse a base that the adapter was not trained on. Only Hub ids can show that."""
        trained_on = str(self.settings.get("base_model_name_or_path"))
        maker = trained_on.partition("/")[0].lower()  # which some GGUF repositories put before the model's name
        models = (name.rpartition("/")[2].lower().removeprefix(f"{maker}_") for name in (trained_on, base.repo_name))
        names = {_REPACKAGED.sub("", model) for model in models}
        if base.on_hub and re.fullmatch(r"\w[\w.-]*/[\w.-]+", trained_on) and len(names) > 1:
            raise LitgenError(
                f"The adapter {self.name} was trained on {trained_on}, not {base.name}. "
                f"If they are the same model, correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )

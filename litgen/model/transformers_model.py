"""The Transformers backend: any other causal language model, as transformers builds and runs it."""

import dataclasses
import inspect
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from litgen.errors import LitgenError, needs_extra
from litgen.model.config import Config
from litgen.model.decoder import Decoder
from litgen.model.families.rope import context_length, rope_parameters
from litgen.model.kv_cache import FullAttentionSpec, KVCacheSpec
from litgen.ops.memory import compute_dtype, is_out_of_memory
from litgen.source import Source

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_USUAL_CONTEXT = 8192  # for a model that states no limit


def is_transformers_model(module: object) -> bool:
    """Tell whether this is one of transformers' generative models, without importing transformers."""
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].GenerationMixin)


def build_on_meta(source: Source) -> "TransformersModel":
    """Build a checkpoint's architecture through transformers, with no weights."""
    kind = source.settings("config.json").get("model_type")
    with needs_extra("transformers", f"{source.name} has model_type {kind!r}, which"):
        import transformers
    known = transformers.CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in known or known[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LitgenError(
            f"{source.name} has model_type {kind!r}, which is not a causal language model that litgen or transformers "
            f"{transformers.__version__} knows. A newer transformers may; a checkpoint's own code is never run."
        )
    try:
        folder = Path(source.path("config.json")).parent
        settings, _ = known[kind].get_config_dict(folder)
        if settings.get("rope_scaling") and settings.get("rope_parameters"):  # transformers would drop the base
            config = known[kind].from_dict(settings | {"rope_scaling": rope_parameters(settings)})
        else:
            config = known[kind].from_pretrained(folder)
        with torch.device("meta"):
            return TransformersModel(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False))
    except Exception as error:  # transformers has no error class of its own
        raise LitgenError(f"transformers cannot build {source.name}: {' '.join(str(error).split())}") from None


def _config_for_planning(module: Any, num_blocks: int) -> Config:
    """Describe a transformers model just well enough to plan its cache and working memory."""
    text_config = module.config.get_text_config()
    vocab_size, hidden_size = module.get_input_embeddings().weight.shape

    def size(name: str, default: int) -> int:
        value = vars(text_config).get(text_config.attribute_map.get(name, name))
        if type(value) is int and value > 0:
            return value
        return default

    num_query_heads = size("num_attention_heads", 1)
    head_size = size("head_dim", max(hidden_size // num_query_heads, 1))
    max_positions = size("max_position_embeddings", _USUAL_CONTEXT)
    return Config(
        block_size=context_length(max_positions, vars(text_config).get("rope_parameters")),
        n_layer=num_blocks,
        n_embd=hidden_size,
        vocab_size=vocab_size,
        padding_multiple=1,
        n_head=size("num_key_value_heads", num_query_heads),
        head_size=size("qk_head_dim", head_size),
        rotary_percentage=0.0,
    )


class _TransformersCacheSpec(FullAttentionSpec):
    """Stands for the cache that transformers keeps, which is never quantised."""

    def dtype(self, device: torch.device, weights: torch.dtype) -> torch.dtype:
        return compute_dtype(device, weights)


class TransformersModel(Decoder):
    """Wraps a transformers model. Its blocks are taken to be the `ModuleList` that has the most weights."""

    supports_batching = False

    def __init__(self, module: Any) -> None:
        lists = {name: child for name, child in module.named_modules() if isinstance(child, nn.ModuleList)}
        if not lists or getattr(module.config, "is_encoder_decoder", False):
            raise LitgenError(f"{type(module).__name__} is not a decoder with a list of blocks.")
        self.prefix = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
        self._module = module
        self._blocks = list(lists[self.prefix])
        self._forward_parameters = inspect.signature(module.forward).parameters
        self.config = _config_for_planning(module, len(self._blocks))

    @property
    def module(self) -> Any:
        return self._module

    @property
    def blocks(self) -> list[Any]:
        return self._blocks

    @property
    def root(self) -> torch.device:
        return self._module.get_input_embeddings().weight.device

    def kv_cache_specs(self) -> list[KVCacheSpec]:
        """Estimate the cache that transformers keeps, for planning."""
        return [_TransformersCacheSpec(self.config.n_query_groups, self.config.head_size)] * len(self._blocks)

    def has_setting(self, key: str) -> bool:
        """Tell whether this architecture has a key of `config.json`. transformers keeps and ignores others."""
        return key in {field.name for field in dataclasses.fields(self._module.config.get_text_config())}

    def require_native(self, feature: str) -> NoReturn:
        kind = self._module.config.model_type
        raise LitgenError(f"{kind} runs through transformers, on the general path, which does not support {feature}.")

    def forward(self, token_ids: Tensor, start: int, cache: object, num_logits: int) -> tuple[Tensor, object]:
        """Run one sequence's tokens from position `start`.

        Returns:
            The logits of the last `num_logits` tokens, and the cache to go on from if the model has one.
        """
        cache_name = next((name for name in _CACHE_NAMES if name in self._forward_parameters), "")
        options = {
            cache_name: cache,
            "position_ids": torch.arange(start, start + len(token_ids), device=token_ids.device)[None],
            "use_cache": True,
            "logits_to_keep": max(num_logits, 1),
        }
        accepted = {name: value for name, value in options.items() if name in self._forward_parameters}
        output = self._module(token_ids[None], **accepted)
        logits = output.logits[0]
        return logits[len(logits) - num_logits :], output.get(cache_name)

    def verify_decode(self) -> None:
        """Refuse one of the few architectures that need inputs which only their own `generate` prepares."""
        try:
            if self._decodes_as_generate_does():
                return
            problem = "its logits differ"
        except Exception as error:  # transformers has no error class of its own
            if is_out_of_memory(error):
                raise
            problem = " ".join(str(error).split())
        kind = self._module.config.model_type
        raise LitgenError(f"{kind} is not supported: litgen cannot step it as transformers does ({problem:.200}).")

    @torch.no_grad()
    def _decodes_as_generate_does(self) -> bool:
        prompt = torch.arange(5, 9, device=self.root) % self.config.vocab_size
        config = sys.modules["transformers"].GenerationConfig(
            max_new_tokens=3,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
            use_cache=True,
            use_mtp=False,  # which MiniMax M2's config turns on
        )
        generated = self._module.generate(prompt[None], config, attention_mask=torch.ones_like(prompt)[None])
        token_ids = generated.sequences[0]
        start = 0
        cache = None
        for end, expected in enumerate(generated.logits, len(prompt)):
            logits, cache = self.forward(token_ids[start:end], start, cache, num_logits=1)
            if cache is not None:
                start = end
            relative_error = (logits - expected).nan_to_num().norm() / expected.nan_to_num(0, 0, 0).norm()
            if relative_error > 2 * torch.finfo(logits.dtype).eps + 1e-3:
                return False
        return True

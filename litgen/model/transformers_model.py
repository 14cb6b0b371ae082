"""Any other causal language model, as transformers builds it. This is the slower, general path."""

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
from litgen.ops.memory import is_out_of_memory
from litgen.source import Source

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_USUAL_CONTEXT = 8192  # for a model that states no limit


def is_transformers_model(module: object) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].GenerationMixin)


def build_on_meta(source: Source) -> "TransformersModel":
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


class TransformersModel(Decoder):
    supports_batching = False

    def __init__(self, module: Any) -> None:
        self._module, text = module, module.config.get_text_config()
        lists = {name: child for name, child in module.named_modules() if isinstance(child, nn.ModuleList)}
        if not lists or getattr(module.config, "is_encoder_decoder", False):
            raise LitgenError(f"{type(module).__name__} is not a decoder with a list of blocks.")
        self.prefix = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
        self._blocks, (rows, width) = list(lists[self.prefix]), module.get_input_embeddings().weight.shape

        def size(name: str, otherwise: int) -> int:
            value = vars(text).get(text.attribute_map.get(name, name))
            return value if type(value) is int and value > 0 else otherwise

        heads = size("num_key_value_heads", size("num_attention_heads", 1))
        max_positions = size("max_position_embeddings", _USUAL_CONTEXT)
        self.config = Config(  # only to plan the cache and working memory by
            block_size=context_length(max_positions, vars(text).get("rope_parameters")),
            n_layer=len(self._blocks),
            n_embd=width,
            vocab_size=rows,
            padding_multiple=1,
            n_head=heads,
            head_size=size("qk_head_dim", size("head_dim", max(width // size("num_attention_heads", 1), 1))),
            rotary_percentage=0.0,
        )
        self._accepted = inspect.signature(module.forward).parameters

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
        return [FullAttentionSpec(self.config.n_query_groups, self.config.head_size)] * len(self._blocks)

    def require_native(self, feature: str) -> NoReturn:
        kind = self._module.config.model_type
        raise LitgenError(f"{kind} runs through transformers, on the general path, which does not support {feature}.")

    def forward(self, token_ids: Tensor, start: int, cache: Any, wanted: int) -> tuple[Tensor, Any]:
        """Logits for the last `wanted` tokens, and the cache to go on from if the model has one."""
        name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        positions = torch.arange(start, start + len(token_ids), device=token_ids.device)[None]
        options = {name: cache, "position_ids": positions, "use_cache": True, "logits_to_keep": max(wanted, 1)}
        out = self._module(token_ids[None], **{key: value for key, value in options.items() if key in self._accepted})
        return out.logits[0, out.logits.shape[1] - wanted :], out.get(name)

    @torch.no_grad()
    def verify_decode(self) -> None:
        """A few architectures need inputs that only their own `generate` prepares. Find out by comparing with it."""
        prompt = torch.arange(5, 9, device=self.root) % self.config.vocab_size
        settings = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
        try:
            config = sys.modules["transformers"].GenerationConfig(**settings, pad_token_id=0, use_cache=True)
            theirs = self._module.generate(prompt[None], config, attention_mask=torch.ones_like(prompt)[None])
            tokens, start, cache, errors = theirs.sequences[0], 0, None, []
            for end, expected in enumerate(theirs.logits, len(prompt)):
                found, cache = self.forward(tokens[start:end], start, cache, 1)
                start = end * (cache is not None)
                errors.append(float((found - expected).nan_to_num().norm() / expected.nan_to_num(0, 0, 0).norm()))
            problem = "its logits differ" if max(errors) > 2 * torch.finfo(found.dtype).eps + 1e-3 else None
        except Exception as error:  # transformers has no error class of its own
            if is_out_of_memory(error):
                raise
            problem = " ".join(str(error).split())
        if problem:
            kind = self._module.config.model_type
            raise LitgenError(f"{kind} is not supported: litgen cannot step it as transformers does ({problem:.200}).")

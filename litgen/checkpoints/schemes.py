"""What a checkpoint's `quantization_config` says, with every variant that we cannot follow refused by name."""

from dataclasses import dataclass
from typing import Any

from litgen.errors import LitgenError
from litgen.source import Source

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int
    group: int | None = None  # `None` is a whole row
    block: tuple[int, int] | None = None  # rows and inputs that share a scale
    zeros_less_one: bool = False  # GPTQ's first format
    inverse: bool = False  # scales are named `weight_scale_inv`
    asymmetric: bool = False  # every matrix has zero points


def _require(method: str, settings: dict[str, Any], name: str, *supported: Any) -> Any:
    """A setting's value. The first that is supported is its default."""
    value = settings.get(name)
    value = supported[0] if value in (None, {}, []) else value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise LitgenError(f"{method} quantisation with {name} {value!r:.80} is not supported.")
    return value


def _group(size: Any) -> int | None:
    if size not in (None, -1) and not (type(size) is int and size > 0):
        raise LitgenError(f"A quantisation's group_size must be a positive integer or -1, not {size!r}.")
    return None if size == -1 else size


def _block(shape: Any) -> tuple[int, int] | None:
    if shape is None:
        return None
    if not isinstance(shape, list) or len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape):
        raise LitgenError(f"A quantisation's block size must be two positive integers, not {shape!r}.")
    return shape[0], shape[1]


def _gptq(settings: dict[str, Any]) -> Scheme:
    for name in ("dynamic", "is_marlin_format", "rotation", "adapter"):
        _require("gptq", settings, name, False)
    formats = {_require("gptq", settings, name, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")}
    bits, group = _require("gptq", settings, "bits", 4, 8), _group(settings.get("group_size"))
    return Scheme("gptq", bits, group, zeros_less_one="gptq_v2" not in formats)


def _awq(settings: dict[str, Any]) -> Scheme:
    supported = {"version": "gemm", "format": "gemm", "zero_point": True, "bits": 4, "w_bit": 4}
    for name, value in supported.items():
        _require("awq", settings, name, value)
    if settings.get("backend") == "llm-awq":
        _require("awq", settings, "backend", "autoawq")
    return Scheme("awq", 4, _group(settings.get("group_size", settings.get("q_group_size", 128))))


def _fp8(settings: dict[str, Any]) -> Scheme:
    _require("fp8", settings, "fmt", "e4m3")
    block = _block(settings.get("weight_block_size"))
    return Scheme("fp8", 8, block and block[1], block, inverse=block is not None)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    method = "compressed-tensors"
    for name in ("kv_cache_scheme", "transform_config"):
        _require(method, settings, name, None)
    _require(method, settings.get("sparsity_config") or {}, "format", "dense")
    _require(method, settings, "format", *_COMPRESSED_FORMATS)
    _require(method, settings, "quantization_status", "compressed", "frozen")
    groups = [group.get("weights") for group in (settings.get("config_groups") or {}).values()]
    if not (groups := [weights for weights in groups if weights]):
        raise LitgenError(f"The {method} quantization_config has no weights in its config_groups.")
    for weights in groups:
        is_float = _require(method, weights, "type", "int", "float") == "float"
        _require(method, weights, "num_bits", *((8,) if is_float else (8, 4)))
        _require(method, weights, "strategy", "group", "channel", "tensor", "block")
        _require(method, weights, "symmetric", *((True,) if is_float else (True, False)))
    blocks = {_block(weights.get("block_structure")) for weights in groups}
    if len(blocks) > 1:
        raise LitgenError(f"{method} quantisation with more than one block_structure is not supported.")
    asymmetric = not any(weights.get("symmetric", True) for weights in groups)
    bits, group = max(weights.get("num_bits", 8) for weights in groups), _group(groups[0].get("group_size"))
    return Scheme(method, bits, group, blocks.pop(), asymmetric=asymmetric)


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}


def scheme_of(source: Source) -> Scheme | None:
    config = {} if source.is_litgpt else source.settings("config.json")
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not settings and config and file in source:
            settings = {"quant_method": method} | source.settings(file)
    if not settings:
        return None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else settings).lower()
    if method not in _READERS:
        raise LitgenError(
            f"{source.name} is quantised with {method}, which is not supported; {', '.join(_READERS)} are. "
            "Or load the unquantised model with quantize int8 or int4."
        )
    return _READERS[method](settings)

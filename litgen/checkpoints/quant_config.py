"""What a checkpoint's `quantization_config` says, with every variant that we cannot follow refused by name."""

import re
from dataclasses import dataclass

import torch

from litgen.checkpoints.ggml_types import MXFP4
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.model.weights import Role
from litgen.ops.packed import QuantConfig
from litgen.source import Settings, Source

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# Methods that always store codes and scales, so that plain floats show the config to be stale. Others, such as BitNet,
# may keep floats and quantise them as the model runs.
_STORED_METHODS = (
    "aqlm", "auto-round", "awq", "bitsandbytes", "compressed-tensors", "eetq", "exl2", "exl3", "fbgemm_fp8", "fp8",
    "gptq", "hqq", "mlx", "modelopt", "mxfp4", "quanto",
)  # fmt: skip
_CODES = re.compile(r"\.(?:qweight|q_weight|W_q|trellis|codes|SCB|absmax|_data|weight_packed|\w+_blocks)$")
_SCALES = re.compile(r"\.\w*scales?(?:_inv)?$")


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's quantised matrices are stored."""

    method: str
    bits: int
    group: int | None = None  # `None` is a whole row
    block: tuple[int, int] | None = None  # rows and inputs that share a scale
    zeros_less_one: bool = False  # GPTQ's first format
    inverse: bool = False  # scales are named `weight_scale_inv`
    asymmetric: bool = False  # every matrix has zero points

    def forecast(self, role: Role, shape: tuple[int, ...], dtype: torch.dtype) -> QuantConfig | None:
        """Guess how a block's weight is held once it is loaded, in a model of this dtype. `None` is plain."""
        if len(shape) < 2 or role & (Role.ROUTER | Role.LATENT_UP | Role.OPAQUE):
            return None
        if self.method == "mxfp4":
            return MXFP4 if role & Role.EXPERT else None
        scale_dtype = torch.float16 if dtype == torch.float16 and not self.block else torch.float32
        return QuantConfig(f"int{self.bits}", self.group or shape[-1], scale_dtype)


def _require[Value](method: str, settings: Settings, name: str, *supported: Value) -> Value:
    """Return a setting's value, refusing any that is not in `supported`. The first of those is the default."""
    value = settings.get(name)
    if value in (None, {}, []):
        return supported[0]
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        raise LitgenError(f"{method} quantisation with {name} {value!r:.80} is not supported.")
    return supported[supported.index(value)]


def _group(size: object) -> int | None:
    if size in (None, -1):
        return None
    if type(size) is not int or size <= 0:
        raise LitgenError(f"A quantisation's group_size must be a positive integer or -1, not {size!r}.")
    return size


def _block(shape: object) -> tuple[int, int] | None:
    if shape is None:
        return None
    if not isinstance(shape, list) or len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape):
        raise LitgenError(f"A quantisation's block size must be two positive integers, not {shape!r}.")
    return shape[0], shape[1]


def _gptq(settings: Settings) -> Scheme:
    for name in ("is_marlin_format", "rotation", "adapter"):
        _require("gptq", settings, name, False)
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):  # leaves modules out, which their tensors show
            continue
        for name in ("bits", "group_size", "adapter"):
            if name in (overrides or {}) and overrides[name] != settings.get(name):
                raise LitgenError(f"gptq quantisation whose dynamic changes {name} for {pattern} is not supported.")
    formats = {_require("gptq", settings, name, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")}
    bits = _require("gptq", settings, "bits", 4, 8)
    group = _group(settings.get("group_size"))
    return Scheme("gptq", bits, group, zeros_less_one="gptq_v2" not in formats)


def _awq(settings: Settings) -> Scheme:
    supported = {"version": "gemm", "format": "gemm", "zero_point": True, "bits": 4, "w_bit": 4}
    for name, value in supported.items():
        _require("awq", settings, name, value)
    if settings.get("backend") == "llm-awq":
        _require("awq", settings, "backend", "autoawq")
    return Scheme("awq", 4, _group(settings.get("group_size", settings.get("q_group_size", 128))))


def _fp8(settings: Settings) -> Scheme:
    _require("fp8", settings, "fmt", "e4m3", "float8_e4m3fn")
    block = _block(settings.get("weight_block_size"))
    if block is None:
        return Scheme("fp8", bits=8)
    return Scheme("fp8", bits=8, group=block[1], block=block, inverse=True)


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", bits=4, group=MXFP4.group)


def _modelopt(settings: Settings) -> Scheme | None:
    if settings.get("quant_algo") is None and not settings.get("config_groups"):  # only the KV cache is quantised
        return None
    algorithm = _require("modelopt", settings, "quant_algo", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo")
    if algorithm == "fp8_pb_wo":
        return Scheme("modelopt", bits=8, group=128, block=(128, 128))
    return Scheme("modelopt", 8)


def _compressed_tensors(settings: Settings) -> Scheme | None:
    method = "compressed-tensors"
    _require(method, settings, "transform_config", None)
    _require(method, settings.get("sparsity_config") or {}, "format", "dense")
    if not settings.get("config_groups"):  # only the KV cache is quantised, or the weights were only pruned
        return None
    _require(method, settings, "format", *_COMPRESSED_FORMATS)
    _require(method, settings, "quantization_status", "compressed", "frozen")
    groups = [group.get("weights") for group in (settings.get("config_groups") or {}).values()]
    groups = [weights for weights in groups if weights]
    if not groups:
        raise LitgenError(f"The {method} quantization_config has no weights in its config_groups.")
    for weights in groups:
        is_float = _require(method, weights, "type", "int", "float") == "float"
        supported_bits = (8,) if is_float else (8, 4)
        _require(method, weights, "num_bits", *supported_bits)
        _require(method, weights, "strategy", "group", "channel", "tensor", "block")
        _require(method, weights, "symmetric", True, False)
        if is_float:
            _require(method, weights, "symmetric", True)
    blocks = {_block(weights.get("block_structure")) for weights in groups}
    if len(blocks) > 1:
        raise LitgenError(f"{method} quantisation with more than one block_structure is not supported.")
    asymmetric = not any(weights.get("symmetric", True) for weights in groups)
    bits = max(weights.get("num_bits", 8) for weights in groups)
    group = _group(groups[0].get("group_size"))
    return Scheme(method, bits, group, block=blocks.pop(), asymmetric=asymmetric)


_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}


def _declared_settings(source: Source) -> object:
    """Return the quantisation's settings from the first of the places where tools put them."""
    config = source.settings("config.json")
    for key in ("quantization_config", "compression_config"):
        settings = config.get(key) or (config.get("text_config") or {}).get(key)
        if settings:
            return settings
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return {"quant_method": "mlx"}
    files = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
    for file, method in files.items():
        if config and file in source:
            return {"quant_method": method} | source.settings(file)
    return None


def _method_of(settings: Settings) -> str:
    """Name the method, which older tools and MLX leave unsaid."""
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("modelopt"):
        return "modelopt"
    if method in ("compressed_tensors", "sparseml"):
        return "compressed-tensors"
    if method:
        return method
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    if "bits" in settings and "group_size" in settings and "desc_act" not in settings:
        return "mlx"
    return "an unnamed method"


def quantisation_settings(source: Source) -> Settings:
    """Return what a checkpoint declares of its quantisation, with a `quant_method`, or nothing if it declares none."""
    if source.is_litgpt or source.manifest is not None:
        return {}
    settings = _declared_settings(source)
    if not settings:
        return {}
    if not isinstance(settings, dict):
        return {"quant_method": str(settings)}
    if isinstance(settings.get("quantization"), dict):  # as in hf_quant_config.json
        settings = settings | settings["quantization"]
    return settings | {"quant_method": _method_of(settings)}


def is_stale(source: Source, settings: Settings) -> bool:
    """Tell whether the weights are plain in spite of these settings, as after merging a QLoRA. None is downloaded."""
    if settings["quant_method"] not in _STORED_METHODS or settings.get("transform_config") or settings.get("rotation"):
        return False
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return False
    if source.holds_weights():
        tensors = {name: tensor for name, tensor in open_tensors(source).items() if not is_unused_part(name)}
        if not all(tensor.is_float for name, tensor in tensors.items() if name.endswith(".weight")):
            return False
        names = list(tensors)
    else:
        weight_map = source.settings("model.safetensors.index.json").get("weight_map") or {}
        names = [name for name in weight_map if not is_unused_part(name)]
    return bool(names) and not _has_codes_or_scales(set(names))


def _has_codes_or_scales(names: set[str]) -> bool:
    """Tell by their names whether any tensors are quantised. A plain model may have scales too, but of no matrix."""
    for name in names:
        scaled = (_SCALES.sub(".weight", name), name.removesuffix("_inv").removesuffix("_scale"))
        if _CODES.search(name) or any(other != name and other in names for other in scaled):
            return True
    return False


def _read_scheme(settings: Settings, where: str) -> Scheme | None:
    method = settings["quant_method"]
    if method not in _READERS:
        raise LitgenError(
            f"{where} is quantised with {method}, which is not supported; {', '.join(_READERS)} are. "
            "Or load the unquantised model with quantize int8 or int4."
        )
    return _READERS[method](settings)


def scheme_of(source: Source) -> Scheme | None:
    """Return how to read a checkpoint's quantised matrices. Which matrices those are, the tensors show.

    Raises:
        LitgenError: If it is in a format that cannot be read. This needs no download of the weights.
    """
    settings = quantisation_settings(source)
    if not settings:
        return None
    try:
        return _read_scheme(settings, source.name)
    except LitgenError as error:
        if is_stale(source, settings):
            return None
        # Merging a QLoRA often leaves this config behind, and one file has no index to show it.
        if settings["quant_method"] == "bitsandbytes" and source.on_hub and not source.holds_weights():
            hint = "If its weights are plain and only its config says otherwise, it loads after `litgen download`."
            raise LitgenError(f"{error} {hint}") from None
        raise

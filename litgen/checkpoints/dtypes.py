"""Find the floating-point type of a checkpoint's weights without downloading them."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cache

import torch

from litgen.checkpoints.files import SAFETENSORS_FLOATS
from litgen.checkpoints.gguf.tensors import FLOAT_TYPES
from litgen.checkpoints.tensors import open_tensors
from litgen.source import Source
from litgen.source.hub import Hub

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def _declared_dtype(source: Source) -> torch.dtype | None:
    config = source.settings("config.json")
    for settings in (config, config.get("text_config") or {}):
        for key in ("dtype", "torch_dtype"):
            dtype = _DTYPES.get(str(settings.get(key)))
            if dtype:
                return dtype
    return None


def _commonest_dtype(counts: Iterable[tuple[object, int]]) -> torch.dtype | None:
    """Return the dtype that has the most values, of those that a model can run in."""
    totals: Counter[torch.dtype] = Counter()
    for dtype, count in counts:
        if isinstance(dtype, torch.dtype) and dtype in _DTYPES.values():
            totals[dtype] += count
    return totals.most_common(1)[0][0] if totals else None


@cache
def _dtype_on_hub(repo: str, commit: str, file: str) -> torch.dtype | None:
    """Read the commonest dtype from the header of one safetensors file on the Hub."""
    import huggingface_hub as hub  # slow to import, and local checkpoints do without it

    try:
        header = hub.parse_safetensors_file_metadata(repo, file, revision=commit)
    except (OSError, hub.errors.HTTPError, hub.errors.SafetensorsParsingError) as error:
        warnings.warn(
            f"{repo} names no dtype, and the header of {file} cannot be read ({type(error).__name__}). "
            "Until the weights are downloaded, they are planned as float32.",
            stacklevel=1,
        )
        return None
    return _commonest_dtype((SAFETENSORS_FLOATS.get(name), count) for name, count in header.parameter_count.items())


def _dtype_of_weights(source: Source) -> torch.dtype | None:
    if source.gguf is not None:
        infos = source.gguf.tensors.values()
        return _commonest_dtype((FLOAT_TYPES.get(info.ggml_type), math.prod(info.shape)) for info in infos)
    if source.holds_weights():
        tensors = open_tensors(source).values()
        return _commonest_dtype((tensor.dtype, math.prod(tensor.shape)) for tensor in tensors)
    if isinstance(source.store, Hub) and source.download_bytes():
        for file in source.weight_files():
            if file.endswith(".safetensors"):
                return _dtype_on_hub(source.store.name, source.store.commit, file)
    return None


def stored_dtype(source: Source) -> torch.dtype:
    """Return the dtype that the config names, or else the weights' own.

    Where neither can be seen, as with pickles that are still on the Hub, it is float32, so that a plan errs safely.
    """
    return _declared_dtype(source) or _dtype_of_weights(source) or torch.float32

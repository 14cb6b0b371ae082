"""List and replace the weights of a model of transformers', and tell which are matrices that may be quantised."""

import re

from torch import Tensor, nn

from litgen.model.packed_tensor import PackedTensor
from litgen.model.weights import Role
from litgen.ops.packed import Packed

_PACKED_SUFFIX = "_packed"  # of the child module that holds a quantised weight's buffers
_ROUTER = re.compile(r"(?:^|\.)(?:gate|\w*router\w*|shared_expert_gate)\.")
_POSITION_TABLE = re.compile(r"pos|wpe")
# A projection with this many inputs for each output is a gate or a time step. It saves little, and errors there grow.
_THIN_RATIO = 16


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter, quantised weight and buffer. A tied weight is listed under each of its names."""
    tensors: dict[str, Tensor] = {}
    for path, child in module.named_modules(remove_duplicate=False):
        if isinstance(child, Packed):
            continue
        for name, tensor in (vars(child) | child._parameters | child._buffers).items():
            is_registered = name in child._parameters or name in child._buffers
            if isinstance(tensor, PackedTensor) or (is_registered and tensor is not None):
                tensors[f"{path}.{name}".lstrip(".")] = tensor
    return tensors


def is_weight(tensor: Tensor) -> bool:
    """Tell a weight from a buffer."""
    return isinstance(tensor, nn.Parameter | PackedTensor)


def names_by_tensor(module: nn.Module) -> list[list[str]]:
    """Group the names of `named_tensors`, so that tied ones are together."""
    groups: dict[int, list[str]] = {}
    for name, tensor in named_tensors(module).items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


def _owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def get_tensor(module: nn.Module, name: str) -> Tensor:
    return getattr(*_owner_of(module, name))


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a weight or a buffer. A quantised weight's buffers become a child module, so they move with the model."""
    owner, attribute = _owner_of(module, name)
    owner._modules.pop(attribute + _PACKED_SUFFIX, None)
    if isinstance(tensor, PackedTensor):
        delattr(owner, attribute)
        owner.add_module(attribute + _PACKED_SUFFIX, tensor.packed)
    setattr(owner, attribute, tensor)


def role_of(module: nn.Module, name: str) -> Role:
    """Say what a weight is for, by the kind of module that holds it."""
    owner, attribute = _owner_of(module, name)
    weight = getattr(owner, attribute)
    if weight is getattr(module.get_input_embeddings(), "weight", None):  # type: ignore[operator]
        return Role.EMBEDDING
    if weight is getattr(module.get_output_embeddings(), "weight", None):  # type: ignore[operator]
        return Role.HEAD
    if _ROUTER.search(name):
        return Role.ROUTER
    if weight.dim() == 3 and "Experts" in type(owner).__name__:
        return Role.OTHER
    is_grouped = "Grouped" in type(owner).__name__  # it multiplies each group of its rows by other inputs
    if attribute != "weight" or is_grouped or _is_kept_in_float32(module, name):
        return Role.OPAQUE
    if isinstance(owner, nn.Embedding):
        return Role.POSITION_EMBEDDING if _POSITION_TABLE.search(name) else Role.LOOKUP_TABLE
    if isinstance(owner, nn.Linear):
        num_outputs, num_inputs = weight.shape
        return Role.RECURRENT_GATE if num_outputs * _THIN_RATIO <= num_inputs else Role.OTHER
    return Role.OPAQUE


def _is_kept_in_float32(module: nn.Module, name: str) -> bool:
    """Tell whether the model's authors found this weight too sensitive even for bfloat16."""
    patterns = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

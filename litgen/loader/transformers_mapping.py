"""Find the stored tensors of a transformers model's matrices, by transformers' own table of conversions.

Most matrices are stored whole, or as rows to stack, so they can be read a chunk at a time. Those that need any other
conversion are left to transformers.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from litgen.checkpoints.files import StoredTensor
from litgen.loader.weight_mapping import MappedWeight, Stored, have_same_values, stack_rows
from litgen.model.transformers_weights import get_tensor, names_by_tensor, role_of
from litgen.model.weights import Role

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter

# The conversions that only stack rows: each step's name and dimension.
_STACKINGS = (
    [("Concatenate", 0)],
    [("MergeModulelist", 0)],
    [("MergeModulelist", 0), ("Concatenate", 1)],  # each expert's gate, then its up projection
)

_ByPattern = dict[str | None, list[Stored]]  # by the pattern of a conversion, or `None` if only the name changes


def matrix_shape(weight: Tensor) -> tuple[int, ...]:
    """Return a weight's shape, with a stack of matrices as one tall matrix."""
    if weight.dim() != 3:
        return tuple(weight.shape)
    return math.prod(weight.shape[:-1]), weight.shape[-1]


def _sort_by_target(
    module: nn.Module, tensors: Mapping[str, Stored]
) -> tuple[dict[str, _ByPattern], dict[str, "WeightConverter"]]:
    """Return the stored tensors that go into each weight, and the conversion that each pattern belongs to."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    known = {name: True for names in names_by_tensor(module) for name in names}
    by_target: dict[str, _ByPattern] = {}
    for name in sorted(tensors, key=dot_natural_key):  # which puts expert 10 after expert 9
        target, pattern = rename_source_key(name, renamings, converters, str(module.base_model_prefix), known)
        if target not in known and name in known:
            target, pattern = name, None
        by_target.setdefault(target, {}).setdefault(pattern, []).append(tensors[name])
    return by_target, {pattern: each for each in converters for pattern in each.source_patterns}


def _parts_in_row_order(
    weight: Tensor, by_pattern: _ByPattern, converters: Mapping[str, "WeightConverter"]
) -> list[Stored] | None:
    """Return the stored tensors whose rows make up a weight, or `None` if stacking them does not give it."""
    pattern, parts = next(iter(by_pattern.items()))
    if pattern is None:
        shape = weight.shape if isinstance(parts[0], StoredTensor) else matrix_shape(weight)
        is_whole = len(by_pattern) == len(parts) == 1 and parts[0].shape == shape
        return parts if is_whole else None

    converter = converters[pattern]
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    if steps not in _STACKINGS or by_pattern.keys() != set(converter.source_patterns):
        return None
    lists = [by_pattern[each] for each in converter.source_patterns]
    if weight.dim() == 2:
        matrices = [[part for each in lists for part in each]]
    elif all(len(each) == len(weight) for each in lists):
        matrices = [list(expert) for expert in zip(*lists, strict=True)]
    else:
        return None
    num_rows, num_columns = weight.shape[-2:]
    for matrix in matrices:
        are_rows = all(part.shape[1:] == (num_columns,) for part in matrix)
        if not are_rows or sum(part.shape[0] for part in matrix) != num_rows:
            return None
    return [part for matrix in matrices for part in matrix]


def _map_matrix(
    weight: Tensor, by_pattern: _ByPattern, converters: Mapping[str, "WeightConverter"]
) -> MappedWeight | None:
    parts = _parts_in_row_order(weight, by_pattern, converters)
    if parts is None or any(isinstance(part, StoredTensor) and not part.is_float for part in parts):
        return None
    return stack_rows(parts, matrix_shape(weight), Role.EXPERT if weight.dim() == 3 else Role.OTHER)


def map_matrices(module: nn.Module, tensors: Mapping[str, Stored]) -> tuple[dict[str, MappedWeight], dict[str, Stored]]:
    """Map the matrices that can be streamed.

    Returns:
        The mapping, in which a tied weight goes by its first name, and the tensors that are left.
    """
    by_target, converters = _sort_by_target(module, tensors)
    mapping = {}
    used: set[int] = set()
    for names in names_by_tensor(module):
        weight = get_tensor(module, names[0])
        copies = [by_target[name] for name in names if name in by_target]  # a tied weight may be stored twice
        if not copies or weight.dim() not in (2, 3) or not weight.numel() or role_of(module, names[0]) == Role.OPAQUE:
            continue
        first, *others = (_map_matrix(weight, by_pattern, converters) for by_pattern in copies)
        if first is not None and all(other is not None and have_same_values(first, other) for other in others):
            mapping[names[0]] = first
            used |= {id(part) for by_pattern in copies for parts in by_pattern.values() for part in parts}
    return mapping, {name: tensor for name, tensor in tensors.items() if id(tensor) not in used}

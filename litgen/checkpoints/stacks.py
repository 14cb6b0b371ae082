"""Present a Hugging Face checkpoint's tensors as its family lists them, where they are stored another way.

A stack of experts becomes one tall matrix with a row for each output, and the modules that never run are left out.
"""

from functools import partial

import numpy as np
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.merge_shards import TensorShard, merge_shards
from litgen.checkpoints.weight_names import prefix_stripper, unused_prefixes
from litgen.model import Config
from litgen.model.families.family import Family, Settings

type Tensors = dict[str, StoredTensor]

_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_BIASES = tuple(f"{stack}_bias" for stack in _STACKS)


def _transposed(stack: StoredTensor) -> StoredTensor:
    """Read `(experts, inputs, outputs)` as `(experts * outputs, inputs)`."""
    num_experts, num_inputs, num_outputs = stack.shape

    def read(expert: int, outputs: slice) -> Tensor:
        columns = stack.rows(slice(expert * num_inputs, (expert + 1) * num_inputs))[:, outputs]
        return columns.contiguous().T.contiguous()  # PyTorch transposes quickly only what is contiguous

    rows = np.arange(num_experts * num_outputs).reshape(num_experts, num_outputs)
    shards = [TensorShard(partial(read, expert), rows[expert]) for expert in range(num_experts)]
    return merge_shards([stack], shards, (rows.size, num_inputs))


def _flattened(biases: StoredTensor) -> StoredTensor:
    size = biases.shape[0] * biases.shape[1]
    return merge_shards([biases], [TensorShard(lambda which: biases.read().flatten()[which], np.arange(size))], (size,))


def _are_transposed(experts: str, tensors: Tensors, config: Config) -> bool:
    """Tell by their shapes whether a block's stacks are stored as in Qwen3-VL. One may be square, but not both."""
    width, size = config.n_embd, config.moe_intermediate_size
    usual_shapes = {f"{experts}.gate_up_proj": (2 * size, width), f"{experts}.down_proj": (width, size)}
    return any(
        name in tensors and tensors[name].shape[1:] == usual[::-1] != usual for name, usual in usual_shapes.items()
    )


def _without_unused(tensors: Tensors, family: Family, settings: Settings) -> Tensors:
    unused = unused_prefixes(family, settings)
    strip_prefixes = prefix_stripper(family)
    return {name: tensor for name, tensor in tensors.items() if not strip_prefixes(name).startswith(unused)}


def as_listed(tensors: Tensors, family: Family, settings: Settings, config: Config) -> Tensors:
    """Return the tensors to match with a model's weights. A stack that has biases gets a `weight` and a `bias`."""
    listed = _without_unused(tensors, family, settings)
    for name, tensor in list(listed.items()):
        if not name.endswith(_STACKS) or len(tensor.shape) != 3:
            continue
        if family.has_transposed_stacks or _are_transposed(name.rpartition(".")[0], tensors, config):
            for part in (name, f"{name}_scale_inv"):
                if part in listed and len(listed[part].shape) == 3:
                    listed[part] = _transposed(listed[part])
        if f"{name}_bias" in listed:
            listed[f"{name}.weight"] = listed.pop(name)
    for name, tensor in list(listed.items()):
        if name.endswith(_BIASES) and len(tensor.shape) == 2:
            listed[name.removesuffix("_bias") + ".bias"] = _flattened(listed.pop(name))
    return listed

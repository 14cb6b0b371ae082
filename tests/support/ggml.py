"""Random matrices in GGML's types, with the values that the `gguf` package gives them."""

import gguf
import numpy as np
import torch

from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.ops.packed import Packed, stacked_config

# Where a block's float16 fields start. Random bytes there could be infinite.
_HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def random_blocks(name, outputs, inputs):
    """Return `(outputs, bytes in a row)` uint8, in which every code and sub-scale can occur."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = torch.randint(256, (outputs, inputs // block_size, block_bytes), dtype=torch.uint8)
    if name == "MXFP4":
        blocks[..., 0] = 118 + blocks[..., 0] % 4
        return blocks.flatten(1)
    for start in _HALVES.get(name, [0]):
        blocks[..., start : start + 2] = (torch.randn(*blocks.shape[:2], 1) / 1000).half().view(torch.uint8)
    return blocks.flatten(1)


def gguf_values(name, raw):
    return torch.from_numpy(np.array(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[name])))


def mixed_case(parts, inputs, dtype=torch.float32, device="cpu"):
    """Return a weight that stacks `(type, outputs)` pairs, and its values."""
    config = stacked_config((outputs, GGML_TYPES[name].quant_config) for name, outputs in parts)
    packed = Packed((sum(outputs for _, outputs in parts), inputs), config, dtype, torch.device(device))
    values = []
    for name, outputs in parts:
        raw = random_blocks(name, outputs, inputs)
        packed.write(sum(map(len, values)), GGML_TYPES[name].rows(raw))
        values.append(gguf_values(name, raw))
    return packed, torch.cat(values)


def ggml_case(name, outputs, inputs, dtype=torch.float32, device="cpu"):
    return mixed_case([(name, outputs)], inputs, dtype, device)

"""Compile the integer kernels for the CPU that Numba is set to, run none, and print their inner loops as JSON."""

import json
import re
import sys
from types import SimpleNamespace

import numba
import torch

from litgen.ops import cpu
from litgen.ops.batch import AttentionSpec, ForwardBatch, build_metadata
from litgen.ops.cpu import runtime
from tests.support.packing import PACKINGS, packed_case

# A label, straight-line code, and a jump back to the label.
_INNER_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t(?!j).*\n)+)\tj\w+\t\1$", re.MULTILINE)


def inner_loops(kernel_name, launch):
    """Each inner loop's instructions, in the kernel so named that `launch` asks for."""
    loops = []

    def compile_kernel(kernel, signature):
        if kernel_name in kernel.__name__:
            assembly = numba.njit(signature, error_model="numpy")(kernel).inspect_asm(signature.args)
            loops.extend(body.strip().split("\n\t") for _, body in _INNER_LOOP.findall(assembly))
        return SimpleNamespace(address=0)

    runtime.compile_kernel = compile_kernel
    runtime.run = lambda instructions: None
    launch()
    return loops


def multiply(weight):
    return inner_loops("matmul", lambda: cpu.linear(torch.zeros(1, 256), weight, None))


def attend():
    batch = ForwardBatch.on(torch.device("cpu"), build_metadata([0], [0], [[0]]))
    batch.set_rotary([torch.zeros(1, 0)] * 2)
    spec = AttentionSpec(1, 1, 1.0, cache_dtype=torch.int16)
    return inner_loops("attend", lambda: cpu.attention(torch.zeros(1, 3 * 64), batch, None, spec))


def packed(kind):
    quant_config = next(config for config in PACKINGS if config.kind == kind)
    return packed_case(quant_config, 16, 256, torch.bfloat16)[0]


if __name__ == "__main__":
    found = {kind: multiply(packed(kind)) for kind in ("int8", "int4")}
    found["16-bit"] = multiply(torch.zeros(16, 256, dtype=torch.bfloat16))
    found["attention"] = attend()
    json.dump(found, sys.stdout)

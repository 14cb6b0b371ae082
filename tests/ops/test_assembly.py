"""The integer kernels' machine code for CPUs with AVX-512 and VNNI, which this one need not have."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from litgen.ops.cpu import simd

ICE_LAKE = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
FEATURES = {"icelake-server": ICE_LAKE, "znver5": f"{ICE_LAKE},+avx512bf16,+avxvnni"}
VECTOR_STORE = re.compile(r"%[xyz]mm\d+, \S*\(.*\)$")


def inner_loops(cpu_name):
    target = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": FEATURES[cpu_name]}
    command = [sys.executable, "-m", "tests.support.inner_loops"]
    return json.loads(subprocess.check_output(command, env=os.environ | target, cwd=Path(__file__).parents[2]))


@pytest.mark.skipif(not simd.IS_X86, reason="Numba compiles only for its own architecture")
@pytest.mark.parametrize("cpu_name", FEATURES)
def test_products_use_the_widest_instruction_and_spill_no_sum(cpu_name):
    tiles = {
        "16-bit": ("vpdpwssd", 24),
        "attention": ("vpdpwssd", 24),
        "int8": ("vpdpbusd", 12),
        "int4": ("vpdpbusd", 12),
    }
    loops = inner_loops(cpu_name)
    for kernel, (instruction, num_sums) in tiles.items():
        most_sums = 0
        for loop in loops[kernel]:
            sums = {line.rpartition(" ")[2] for line in loop if line.startswith(instruction)}
            if not sums:
                continue
            assert all(register.startswith("%zmm") for register in sums), (kernel, loop)
            # A loop that also scales its sums may keep their float totals in memory.
            num_scaled = sum(line.startswith("vcvtdq2ps") for line in loop)
            assert len(list(filter(VECTOR_STORE.search, loop))) <= num_scaled, (kernel, loop)
            most_sums = max(most_sums, len(sums))
        assert most_sums >= num_sums, f"{kernel}'s largest tile does not use {instruction} for each of its sums"

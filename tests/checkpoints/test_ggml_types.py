"""GGML's types in our layouts, against the `gguf` package."""

import math

import numpy as np
import pytest
import torch

from litgen.checkpoints import ggml_types
from litgen.checkpoints.ggml_types import GGML_TYPES, MXFP4
from litgen.ops import cpu, reference
from litgen.ops.packed import dequantise_rows, pack_words, packed_shapes, split_bits, unpack_words
from tests.support.ggml import ggml_case, gguf_values, mixed_case, random_blocks


@pytest.mark.parametrize("name", GGML_TYPES)
@pytest.mark.parametrize("outputs", [5, 32])
def test_weights_equal_those_of_the_gguf_package(name, outputs):
    packed, values = ggml_case(name, outputs, 768)
    assert torch.equal(packed.dequantise(), values)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_a_large_matrix_is_converted_by_a_kernel_to_the_same_weights(name):
    calls = ggml_types._compiled.cache_info()
    packed, values = ggml_case(name, 401, 4096)
    assert ggml_types._compiled.cache_info() != calls
    assert torch.equal(packed.dequantise(), values)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_a_type_grows_by_under_4_percent(name):
    assert ggml_case(name, 32, 512)[0].nbytes < 1.04 * random_blocks(name, 32, 512).nbytes


def test_every_exponent_of_mxfp4():
    raw = random_blocks("MXFP4", 256, 32)
    raw[:, 0] = torch.arange(256)
    with np.errstate(over="ignore"):
        assert torch.equal(dequantise_rows(GGML_TYPES["MXFP4"].rows(raw), MXFP4), gguf_values("MXFP4", raw))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_words_are_laid_out_as_documented(bits):
    codes = torch.randint(2**bits, (1, 32), dtype=torch.uint8)
    low, high = split_bits(bits)
    expected = 0
    for index, code in enumerate(codes[0].tolist()):
        j, b, s = np.unravel_index(index, (low, 4, 8 // low))
        place = int(high * (j * 8 // low + s))
        expected |= code % 2**low << low * index | code >> low << 32 * (low + place // 8) + 8 * int(b) + place % 8
    words = pack_words(codes, bits)
    assert int.from_bytes(words.numpy().tobytes(), "little") == expected
    assert torch.equal(unpack_words(words, bits), codes)


def test_stacked_types_each_keep_their_layout():
    packed, values = mixed_case([("Q4_K", 24), ("Q4_K", 8), ("Q6_K", 8), ("Q8_0", 5)], 512)
    assert [len(part) for part in packed.parts] == [32, 8, 5]
    assert torch.equal(packed.dequantise(), values)
    buffers = packed_shapes(packed.shape, packed.quant_config).values()
    assert packed.nbytes == sum(math.prod(shape) * dtype.itemsize for shape, dtype in buffers)
    x = torch.randn(3, 512)
    bias = torch.randn(45)
    expected = x @ values.T + bias
    for backend in (reference, cpu):
        torch.testing.assert_close(backend.linear(x, packed, bias), expected, atol=5e-5 * expected.abs().max(), rtol=0)

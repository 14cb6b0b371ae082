"""Compile every Triton kernel for the compute capabilities that are given, as launches on real shapes would."""

import importlib
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.ops import cuda, reference
from litgen.ops.backend import Gate, Projection, RouterConfig
from litgen.ops.cuda import adapters, launch, matmul, mixture, packed, recurrent, rowwise, sampling, tiles
from litgen.ops.lora import LoRAWeights, StackedLoRA
from litgen.ops.packed import Packed
from tests.support.attention_kernels import latent_attention, paged_attention
from tests.support.latent import latent_case, routed_case
from tests.support.packing import PACKINGS
from tests.support.paging import attention_case, recurrence_case

SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10}  # for one block


def launch_all(dtype):
    def blank(*shape):
        return torch.empty(shape, dtype=dtype)

    x = blank(2, 4096)
    gain = blank(4096)
    few = tiles.height_for(x, 1)
    many = tiles.height_for(x, 64)
    matmul.gemm(x, Projection(blank(8192, 4096)), None, few)
    if dtype != torch.float32:
        matmul.gemm(blank(2, 300), Projection(blank(50, 300), blank(50)), None, few)
        rowwise.embedding(x, torch.zeros(2, dtype=torch.int32))
        rowwise.add_and_norm(x, x, x, gain, gain, 1e-5, True, 0.0)
        rowwise.add_and_norm(x, None, None, gain, None, 1e-5, False, 1.0)
        rowwise.qk_norm(x, gain[:128], gain[:128], 16, 8, 1e-5, 0.0)
        for kind in reference.ACTIVATIONS:
            rowwise.activate(x, kind, x)
    for quant_config in (PACKINGS[2], PACKINGS[4]) if dtype == torch.float16 else PACKINGS[:1]:
        matmul.gemm(x, Projection(Packed((64, 4096), quant_config, dtype, x.device)), None, few)
    if dtype == torch.float16:
        for name in ("Q3_K", "Q4_K", "MXFP4"):
            matmul.gemm(x, Projection(Packed((64, 4096), GGML_TYPES[name].quant_config, dtype, x.device)), None, few)
        matmul.gemm(x, Projection(Packed((128, 4096), PACKINGS[2], dtype, x.device)), None, many)
        experts = Packed((128 * 128, 128), PACKINGS[0], dtype, x.device)
        mixture.fused_moe(
            blank(2, 128), blank(2, 128), experts, experts, experts, RouterConfig(8, True, "silu"), height=many
        )
        for name in ("grouped", "clamped"):
            mixture.fused_moe(*routed_case(name, 2, dtype), height=few)
        updates = StackedLoRA({1: LoRAWeights(x, x)}, 2, x, is_embedding=False)
        adapters.add_lora(x, x, updates, None, many)
        adapted = Projection(blank(4096, 4096), None, updates, torch.zeros(2, dtype=torch.int32))
        matmul.gemm(x, adapted, Gate(adapted, "silu"), few)
        recurrence_case(recurrent.gated_delta_rule, dtype)
        sampling.sample_into(torch.zeros(2, dtype=torch.int32), blank(2, 32000), torch.zeros(2, 5), 32000)
    packed.embedding(Packed((64, 4096), PACKINGS[2], dtype, x.device), torch.zeros(2, dtype=torch.int32))
    shapes = {torch.bfloat16: [(32, 8, 128, 64, 0)], torch.float16: [(7, 1, 80, 10, 8), (8, 4, 256, 128, 0)]}
    for *heads, window in shapes.get(dtype, [(12, 12, 64, 0, 0)]):
        for splits in (0, 2):
            case = attention_case(*heads, [(0, 2)], window, sloped=bool(window))
            case.run(paged_attention(splits, blank(heads[0]) if window else None), dtype)
    if dtype == torch.float16:
        attention_case(8, 1, 512, 256, [(0, 2)]).run(paged_attention(2), dtype)
        latent_size = 512 if launch.has_tensor_cores(x) else 128  # without them, real ones fall back
        latent_case(20, latent_size, 192, 64, 256, [(0, 2)]).run(latent_attention(2), dtype)


def compile_for(capability):
    target = GPUTarget("cuda", capability, 32)
    compiled = set()
    backend = make_backend(target)

    def run(kernel, grid, arguments, constants):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
        options, *source = kernel._pack_args(backend, constants, *bound)
        binary = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[capability], (kernel, constants)
        compiled.add(kernel)

    launch.run = run
    launch.capability = lambda _: divmod(capability, 10)
    for dtype in (torch.float16, torch.float32, *[torch.bfloat16] * (capability >= 80)):
        launch_all(dtype)
    modules = [
        importlib.import_module(f"{cuda.__name__}.{found.name}") for found in pkgutil.iter_modules(cuda.__path__)
    ]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)}
    helpers = {kernel for kernel in kernels if any(f"{kernel.__name__}(" in k.src for k in kernels - {kernel})}
    assert compiled >= kernels - helpers, kernels - helpers - compiled


for argument in sys.argv[1:]:
    compile_for(int(argument))

"""Inputs for latent attention's kernels and for the further options of `fused_moe`."""

from dataclasses import dataclass

import torch

from litgen.ops.backend import ClampedSwiGLU, ExpertVectors, Projection, RouterConfig
from litgen.ops.batch import AttentionMetadata, ForwardBatch, LatentSpec
from litgen.ops.lora import LoRAWeights, StackedLoRA
from tests.support.paging import attention_case

ROUTERS = {
    "sigmoid": RouterConfig(3, True, "silu", "sigmoid"),
    "grouped": RouterConfig(3, False, "silu", "sigmoid", num_groups=5, top_groups=2, scale=2.5),
    "clamped": RouterConfig(2, True, "silu", clamp=ClampedSwiGLU(1.7, 0.8)),
    "scaled": RouterConfig(2, True, "gelu_tanh"),
}


def routed_case(name, rows, dtype=torch.float32, device="cpu"):
    """Arguments for 35 experts, with the vectors that go with one of `ROUTERS`."""

    def noise(*shape):
        return torch.randn(shape).to(device, dtype)

    matrices = [noise(35 * 24, 40) / 5, noise(35 * 24, 40) / 5, noise(35 * 40, 24) / 5]
    vectors = ExpertVectors(choice_bias=torch.randn(35, device=device) / 4)
    if name == "clamped":
        vectors = ExpertVectors(None, None, *(noise(len(matrix)) for matrix in matrices))
    if name == "scaled":
        vectors = ExpertVectors(scales=noise(35))
    logits = (torch.rand(rows, 35).argsort() - 17) / 8  # with no ties
    return noise(rows, 40), logits.to(device, dtype), *matrices, ROUTERS[name], vectors


@dataclass
class LatentCase:
    inputs: list
    up: torch.Tensor
    updates: dict
    layout: AttentionMetadata
    angles: torch.Tensor
    pool: tuple
    spec: LatentSpec

    def run(self, latent_attention, dtype=torch.float32, device="cpu"):
        """The output, and the pool afterwards."""
        pool = tuple(tensor.to(device, dtype, copy=True) for tensor in self.pool)
        batch = ForwardBatch.on(torch.device(device), self.layout)
        batch.cos = self.angles.cos().to(device)
        batch.sin = self.angles.sin().to(device)
        up = Projection(self.up.to(device, dtype))
        if self.updates:
            lora = StackedLoRA(self.updates, 3, up.weight, is_embedding=False)
            up = up._replace(lora=lora, lora_ids=batch.device_metadata.lora_ids)
        out = latent_attention([tensor.to(device, dtype) for tensor in self.inputs], up, batch, pool, self.spec)
        return out.float().cpu(), [tensor.float().cpu() for tensor in pool]


def latent_case(heads, latent_size, plain_size, rotary_size, value_size, spans, interleaved=True, adapted=False):
    """The pages and spans are as in `attention_case`. With `adapted`, the sequences take turns among three LoRA ids."""
    paged = attention_case(1, 1, latent_size, rotary_size // 2, spans)
    layout = paged.layout._replace(page_tables=paged.layout.page_tables[:, 1:].copy())
    layout.lora_ids[:-1] = [(index + 1) % 3 for index, (_, new) in enumerate(spans) for _ in range(new)]
    widths = (heads * (plain_size + rotary_size), rotary_size, latent_size)
    inputs = [torch.randn(len(paged.qkv), width).bfloat16().float() for width in widths]
    up = (torch.randn(heads * (plain_size + value_size), latent_size) / latent_size**0.5).bfloat16().float()
    ranks = {1: 3, 2: 5} if adapted else {}
    updates = {
        lora_id: LoRAWeights(torch.randn(rank, latent_size) / latent_size**0.5, torch.randn(rank, len(up)) / 4)
        for lora_id, rank in ranks.items()
    }
    pool = (paged.pool[0][:, :, :rotary_size].contiguous(), paged.pool[1])
    return LatentCase(inputs, up, updates, layout, paged.angles, pool, LatentSpec(heads, 0.11, interleaved))

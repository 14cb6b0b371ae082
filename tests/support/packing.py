"""Random packed matrices, with the values that they stand for."""

import torch

from litgen.ops.packed import Codes, Packed, Packing
from litgen.ops.reference import Choice

PACKINGS = [
    Packing("int4", 32, balanced=True),
    Packing("int4", 16, torch.float32, ordered=True),
    Packing("int8", 256),
    Packing("int8", 48, torch.float32),
    Packing("fp8", 128, torch.float32),
]
ORDER_PER_EXPERT = Packing("int4", 16, ordered=True, num_orders=5)


def packed_case(packing, outputs, inputs, dtype=torch.float32, device="cpu"):
    packed = Packed((outputs, inputs), packing, dtype, torch.device(device))
    codes, groups = torch.randint(2**packed.bits, (outputs, inputs), dtype=torch.uint8), -(-inputs // packing.group)
    scales = (torch.rand(outputs, groups) / 2**packed.bits).to(packing.scale_dtype)
    zeros, group = torch.randint(256, (outputs, groups), dtype=torch.uint8), torch.arange(inputs) // packing.group
    if packing.kind == "fp8":
        codes[codes & 127 == 127] = 1
    values = (
        codes.view(torch.float8_e4m3fn).double()
        if packing.kind == "fp8"
        else codes - zeros[:, group].double() / 2 ** (8 - packed.bits)
    )
    values = values * scales[:, group]
    for rows in (slice(0, 3), slice(3, outputs)):
        packed.write(rows.start, Codes(codes[rows], scales[rows], zeros[rows]))
    if packing.balanced:
        values = values * packed.gains.copy_(torch.rand(inputs) + 0.5).cpu()
    if packing.num_orders > 1:
        for order, expert in zip(packed.order, values.chunk(packing.num_orders), strict=True):
            expert.copy_(expert[:, order.copy_(torch.randperm(inputs)).cpu().argsort()])
    elif packing.ordered:
        values = values[:, packed.order.copy_(torch.randperm(inputs)).cpu().argsort()]
    return packed, values


def experts_case(packing, rows, dtype=torch.float32, device="cpu"):
    """Arguments for five experts whose rows do not fill whole panels."""
    shapes = [(5 * 24, 40), (5 * 24, 40), (5 * 40, 24)]
    matrices = [
        packed_case(packing, *s, dtype, device)[0] if packing else torch.randn(s).div(5).to(device, dtype)
        for s in shapes
    ]
    logits = torch.rand(rows, 5).argsort() / 2  # with no ties
    return torch.randn(rows, 40).to(device, dtype), logits.to(device, dtype), *matrices, Choice(2, rows > 1, "silu")

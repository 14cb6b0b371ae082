"""Random packed matrices, with the values that they stand for."""

import torch

from litgen.ops.backend import RouterConfig
from litgen.ops.packed import Packed, QuantConfig, QuantizedRows

PACKINGS = [
    QuantConfig("int4", 32, smoothed=True),
    QuantConfig("int4", 16, torch.float32, desc_act=True),
    QuantConfig("int8", 256),
    QuantConfig("int8", 48, torch.float32),
    QuantConfig("fp8", 128, torch.float32),
]
ORDER_PER_EXPERT = QuantConfig("int4", 16, desc_act=True, num_orders=5)


def packed_case(quant_config, outputs, inputs, dtype=torch.float32, device="cpu"):
    packed = Packed((outputs, inputs), quant_config, dtype, torch.device(device))
    codes = torch.randint(2**packed.bits, (outputs, inputs), dtype=torch.uint8)
    groups = -(-inputs // quant_config.group)
    scales = (torch.rand(outputs, groups) / 2**packed.bits).to(quant_config.scale_dtype)
    zeros = torch.randint(256, (outputs, groups), dtype=torch.uint8)
    group = torch.arange(inputs) // quant_config.group
    if quant_config.kind == "fp8":
        codes[codes & 127 == 127] = 1
    values = (
        codes.view(torch.float8_e4m3fn).double()
        if quant_config.kind == "fp8"
        else codes - zeros[:, group].double() / 2 ** (8 - packed.bits)
    )
    values = values * scales[:, group]
    for rows in (slice(0, 3), slice(3, outputs)):
        packed.write(rows.start, QuantizedRows(codes[rows], scales[rows], zeros[rows]))
    if quant_config.smoothed:
        values = values * packed.channel_scales.copy_(torch.rand(inputs) + 0.5).cpu()
    if quant_config.num_orders > 1:
        for order, expert in zip(packed.order, values.chunk(quant_config.num_orders), strict=True):
            expert.copy_(expert[:, order.copy_(torch.randperm(inputs)).cpu().argsort()])
    elif quant_config.desc_act:
        values = values[:, packed.order.copy_(torch.randperm(inputs)).cpu().argsort()]
    return packed, values


def random_packed(quant_config, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A matrix in which every code and sub-scale can occur."""
    weight = Packed((outputs, inputs), quant_config, dtype, torch.device(device))
    for name, buffer in weight.panels._asdict().items():
        if buffer is None:
            continue
        if buffer.is_floating_point():
            buffer.copy_(torch.randn(buffer.shape) / 2**weight.bits / (64 if quant_config.sub_group else 4))
        elif name == "scales":  # exponents
            buffer.copy_(torch.randint(120, 124, buffer.shape))
        else:
            buffer.view(torch.uint8).copy_(torch.randint(256, buffer.view(torch.uint8).shape))
    return weight


def experts_case(quant_config, rows, dtype=torch.float32, device="cpu"):
    """Arguments for five experts whose rows do not fill whole panels."""
    shapes = [(5 * 24, 40), (5 * 24, 40), (5 * 40, 24)]
    matrices = [
        packed_case(quant_config, *s, dtype, device)[0] if quant_config else torch.randn(s).div(5).to(device, dtype)
        for s in shapes
    ]
    logits = torch.rand(rows, 5).argsort() / 2  # with no ties
    return (
        torch.randn(rows, 40).to(device, dtype),
        logits.to(device, dtype),
        *matrices,
        RouterConfig(2, rows > 1, "silu"),
    )

"""Inputs for attention kernels: scattered pages, with NaN in every slot that holds no token."""

from dataclasses import dataclass

import torch

from litgen.ops.batch import (
    PAGE_SIZE,
    READ,
    WRITE,
    AttentionMetadata,
    AttentionSpec,
    ForwardBatch,
    GatedDeltaSpec,
    build_metadata,
    page_pool,
    pages_for,
    state_pool,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where the kernels run; on the CPU, in Triton's interpreter


def record_launches(monkeypatch):
    """Return a list that gains the name of each kernel that is launched. Earlier self-checks are forgotten."""
    from litgen.ops.cuda import launch, self_check  # the CPU's tests use this file too, and need no Triton

    names = []
    run_on_gpu = launch.run

    def run(kernel, grid, arguments, constants):
        names.append(kernel.fn.__name__)
        if DEVICE == "cuda":
            run_on_gpu(kernel, grid, arguments, constants)
        else:
            kernel[grid](*arguments, **constants)

    monkeypatch.setattr(launch, "run", run)
    for name, value in list(vars(self_check).items()):
        if isinstance(value, set | dict) and not name.startswith("__"):
            monkeypatch.setattr(self_check, name, type(value)())
    return names


@dataclass
class AttentionCase:
    qkv: torch.Tensor
    layout: AttentionMetadata
    angles: torch.Tensor
    pool: tuple
    heads: AttentionSpec

    def run(self, attention, dtype=torch.float32, device="cpu"):
        """The output, and the pool afterwards."""
        pool = tuple(tensor.to(device, dtype, copy=True) for tensor in self.pool)
        batch = ForwardBatch.on(torch.device(device), self.layout)
        batch.cos = self.angles.cos().to(device)
        batch.sin = self.angles.sin().to(device)
        out = attention(self.qkv.to(device, dtype), batch, pool, self.heads)
        return out.float().cpu(), [tensor.float().cpu() for tensor in pool]


def attention_case(heads, kv_heads, size, pairs, spans, window=0, sloped=False):
    """`spans` gives each sequence's cached and new tokens. One row of padding comes last."""
    columns = max(pages_for(cached + new) for cached, new in spans)
    table = torch.randperm(len(spans) * columns).view(len(spans), columns)
    keys, values = (t.fill_(torch.nan) for t in page_pool(table.numel(), kv_heads, size, torch.float32, table.device))
    positions = []
    sequences = []
    for sequence, (cached, new) in enumerate(spans):
        old = torch.arange(cached)
        if window:  # pages behind the window have been given away
            old = old[old // PAGE_SIZE >= (cached - window + 1) // PAGE_SIZE]
        pages = table[sequence, old // PAGE_SIZE]
        places = old % PAGE_SIZE
        keys[pages, :, :, places], values[pages, :, places] = (
            torch.randn(2, len(old), kv_heads, size).bfloat16().float()
        )
        positions += range(cached, cached + new)
        sequences += [sequence * columns] * new
    pages = torch.stack([table.flatten() * 0, table.flatten()], 1).int().numpy()
    layout = build_metadata([*positions, -1], [*sequences, 0], pages)
    spec = AttentionSpec(
        heads, kv_heads, 0.17, window, tuple(0.5**head for head in range(heads)) if sloped else (), cache_group=1
    )
    qkv = torch.randn(len(positions) + 1, (heads + 2 * kv_heads) * size).bfloat16().float()
    return AttentionCase(qkv, layout, torch.rand(len(qkv), pairs) * 6, (keys, values), spec)


def assert_nan_is_causal(attend, size=8):
    """A key or value that is NaN reaches its own token and the later ones, and changes no bit of the earlier ones."""
    case = attention_case(1, 1, size, 0, [(0, 36)])
    clean_qkv = case.qkv
    clean = attend(case)
    for row, column in [(0, size), (1, 2 * size), (32, size), (32, 2 * size)]:
        case.qkv = clean_qkv.clone()
        case.qkv[row, column] = torch.nan
        out = attend(case)
        assert torch.equal(out[:row], clean[:row])
        assert out[row:36].isnan().any(-1).all()


@dataclass
class RecurrenceCase:
    inputs: list
    weights: list
    layout: AttentionMetadata
    pool: tuple
    spec: GatedDeltaSpec

    def run(self, gated_delta_rule, dtype=torch.float32, device="cpu"):
        """The output, and the pool afterwards."""
        pool = tuple(tensor.to(device, copy=True) for tensor in self.pool)
        inputs = [tensor.to(device, dtype) for tensor in self.inputs]
        weights = [tensor.to(device, dtype) for tensor in self.weights]
        batch = ForwardBatch.on(torch.device(device), self.layout)
        return gated_delta_rule(inputs, weights, batch, pool, self.spec), *pool


def recurrent_step(spec, sequences):
    """`sequences` gives each one's positions, the slot that it reads, and the slots that it writes by row."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size):
        return torch.randn(size, generator=generator).bfloat16().float()

    positions = []
    tables = []
    states = []
    for table, (own_positions, read, writes) in enumerate(sequences):
        positions += own_positions
        tables += [table] * len(own_positions)
        states.append((len(own_positions), read, writes.get(0, -1)))
        states += [(0, -1, writes.get(row, -1)) for row in range(1, len(own_positions))]
    layout = build_metadata([*positions, -1], [*tables, 0], [[0]], states=[*states, (0, -1, -1)])

    num_slots = int(layout.states[:, [READ, WRITE]].max()) + 2
    pool = tuple(tensor.fill_(torch.nan) for tensor in state_pool(num_slots, spec, torch.device("cpu")))
    reads = [read for _, read, _ in sequences if read >= 0]
    for tensor in pool:
        tensor[reads] = noise(len(reads), *tensor.shape[1:])
    num_heads = spec.num_value_heads
    inputs = [noise(len(positions) + 1, size) for size in (spec.channels, num_heads, num_heads)]
    weights = [noise(spec.conv_kernel_size, spec.channels), (noise(num_heads) - 2).bfloat16().float(), noise(num_heads)]
    return RecurrenceCase(inputs, weights, layout, pool, spec)


def recurrence_case(gated_delta_rule, dtype=torch.float32, device="cpu"):
    """The output and the pool, for a fresh sequence, one that goes on, one with a hole, and a prompt."""
    sequences = [
        ([0, 1], -1, {1: 0}),
        ([7], 1, {0: 1}),
        ([30, 31, -1, 32, 33], 2, {1: 4, 4: 3}),
        (range(5, 40), 5, {1: 6, 34: 5}),
    ]
    return recurrent_step(GatedDeltaSpec(2, 4, 12, 40, 3), sequences).run(gated_delta_rule, dtype, device)

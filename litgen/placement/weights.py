"""Put a model's weights on their devices: from a checkpoint, from where they are, or at random."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.families import family_of
from litgen.ops.memory import zeros
from litgen.ops.transfer import transfer
from litgen.placement.devices import weight_dtype
from litgen.placement.matching import HEAD, match_tensors
from litgen.placement.plan import Plan
from litgen.source import Source

Homes = dict[str, tuple[torch.dtype, torch.device]]


def _homes(model: GPT, plan: Plan, precision: str | None, dtypes: Mapping[str, torch.dtype]) -> Homes:
    """The dtype and device for each of these parameters."""
    sizes: Counter[torch.dtype] = Counter()
    for name, dtype in dtypes.items():
        sizes[dtype] += model.get_parameter(name).numel()
    usual, block_devices, homes = sizes.most_common(1)[0][0], plan.block_devices, {}
    for name, dtype in dtypes.items():
        device = block_devices[int(name.split(".")[2])] if name.startswith("transformer.h.") else plan.root
        homes[name] = weight_dtype(precision, dtype, usual, device), device
    return homes


def _assign(model: GPT, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, nn.Parameter(tensor, model.get_parameter(name).requires_grad))


def _own_dtypes(model: GPT) -> dict[str, torch.dtype]:
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters(remove_duplicate=False)}
    if model.lm_head.weight is model.transformer.wte.weight:
        del dtypes[HEAD]
    return dtypes


def _tie(model: GPT, homes: Homes) -> None:
    if HEAD not in homes:
        model.tie_head()


@contextmanager
def _new_weights(model: GPT, homes: Homes) -> Iterator[dict[str, Tensor]]:
    """Tensors to fill. The model gets them only when all are full, and is on the meta device until then."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        _assign(model, name, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    _tie(model, homes)
    # All are mapped before any is written, so that neighbours share huge pages.
    tensors = {name: zeros(model.get_parameter(name).shape, *home, dense=True) for name, home in homes.items()}
    yield tensors
    for name, tensor in tensors.items():
        _assign(model, name, tensor)
    _tie(model, homes)


def _check_range(name: str, narrowed: Tensor, original: torch.dtype) -> None:
    if narrowed.dtype == torch.float16 != original and narrowed.isinf().any():
        raise LitgenError(f"{name} has values too large for float16. Use precision bf16-true or 32-true.")


def load_weights(model: GPT, plan: Plan, precision: str | None, source: Source) -> None:
    matches = match_tensors(model, open_tensors(source), family_of(source)[0], source.name)
    homes = _homes(model, plan, precision, {name: match.dtype for name, match in matches.items()})
    with _new_weights(model, homes) as tensors:
        previous = None
        # File by file, so that one is open at a time.
        for name, match in sorted(matches.items(), key=lambda item: item[1].parts[0].file.path):
            if previous is not None and previous is not match.parts[0].file:
                previous.close()
            previous = match.parts[0].file
            for view, rows in match.pieces(tensors[name], model.config):
                _check_range(name, view.copy_(rows), rows.dtype)


def randomise_weights(model: GPT, plan: Plan, precision: str | None) -> None:
    with _new_weights(model, _homes(model, plan, precision, _own_dtypes(model))) as tensors:
        for name, tensor in tensors.items():
            if tensor.dim() > 1:
                tensor.normal_(std=0.02)
            elif name.endswith(".weight"):  # a norm's
                tensor.fill_(1)


def move_weights(model: GPT, plan: Plan, precision: str | None) -> None:
    homes = _homes(model, plan, precision, _own_dtypes(model))
    for name, (dtype, device) in homes.items():
        parameter = model.get_parameter(name)
        if (parameter.dtype, parameter.device) != (dtype, device):
            moved = transfer(parameter.detach(), device).to(dtype)
            _check_range(name, moved, parameter.dtype)
            _assign(model, name, moved)
            _tie(model, homes)
    for block, device in zip(model.blocks, plan.block_devices, strict=True):
        block.to(device)  # buffers of modules that a user put in

"""Attach a cache to each block, and notice when a user has disturbed one."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from litgen.errors import LitgenError
from litgen.model.block import Block
from litgen.model.kv_cache import cache_owners
from litgen.model.mixers import Mixer


def find_mixers(blocks: Iterable[nn.Module]) -> list[Mixer]:
    """Return the blocks' mixers in order. A user may have wrapped a block, or its mixer, in a module of their own."""
    mixers = []
    for block in blocks:
        if type(block) is Block and isinstance(block.attn, Mixer):
            mixers.append(block.attn)
        else:
            mixers += [module for module in block.modules() if isinstance(module, Mixer)]
    return mixers


class KVPools:
    """Remembers the buffers that a model's mixers were given."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self._weight_dtypes: list[torch.dtype] = []

    def allocate(
        self, mixers: Sequence[Mixer], num_pages: Mapping[str, int], stage_starts: Collection[int] = ()
    ) -> None:
        """Give each mixer an empty cache, with the number of pages of its cache group.

        Stages may be at different steps, so no cache is shared across the start of one.
        """
        if len(set(mixers)) < len(mixers):
            raise LitgenError("A block occurs twice, and would share its cache. Use copy.deepcopy for the second.")
        for run in _runs(mixers, stage_starts):
            for mixer, owner in zip(run, cache_owners([mixer.kv_cache_spec for mixer in run]), strict=True):
                if run[owner] is mixer:
                    mixer.kv_cache = mixer.build_kv_cache(num_pages[mixer.kv_cache_spec.group])
                else:
                    mixer.kv_cache = run[owner].kv_cache
        self.buffers = _buffers(mixers)
        self._weight_dtypes = _weight_dtypes(mixers)

    def are_intact(self, mixers: Sequence[Mixer]) -> bool:
        """Tell whether the mixers still hold the buffers that they were given.

        Kernels trust a pool's size and type, which a block that was swapped in, moved or cast may not have.
        """
        held = _buffers(mixers)
        if not held or len(held) != len(self.buffers):
            return False
        if _weight_dtypes(mixers) != self._weight_dtypes:  # a cast passes over buffers of integers
            return False
        return all(map(operator.is_, held, self.buffers))


def _runs(mixers: Sequence[Mixer], stage_starts: Collection[int]) -> list[list[Mixer]]:
    """Divide the mixers wherever a stage starts, or the device or dtype changes."""
    runs: list[list[Mixer]] = []
    previous = None
    for index, mixer in enumerate(mixers):
        weight = mixer.first_matrix()
        if index in stage_starts or (weight.device, weight.dtype) != previous:
            runs.append([])
        runs[-1].append(mixer)
        previous = (weight.device, weight.dtype)
    return runs


def _weight_dtypes(mixers: Sequence[Mixer]) -> list[torch.dtype]:
    return [mixer.first_matrix().dtype for mixer in mixers]


def _buffers(mixers: Sequence[Mixer]) -> list[Tensor]:
    """Return every mixer's buffers, or none if any mixer has no cache."""
    buffers: list[Tensor] = []
    for mixer in mixers:
        cache = mixer.kv_cache
        if cache is None:
            return []
        buffers += (cache.k, cache.v)
    return buffers

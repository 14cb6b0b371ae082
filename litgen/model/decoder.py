"""What the loader, planner and executor need of a model, whether it is a `GPT` or one of transformers'."""

import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from litgen.errors import LitgenError
from litgen.model.config import Config
from litgen.model.kv_cache import KVCacheSpec

if TYPE_CHECKING:
    from litgen.model.gpt import GPT


class _CacheLease:
    """Marks a module whose cache an engine is using. It lapses if the engine is garbage, and a copy does not get it."""

    def __init__(self, holder: object) -> None:
        self.holder = weakref.ref(holder)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


class Decoder:
    """A decoder-only model. Its state is kept on `module`, which several `Decoder`s may wrap in turn."""

    config: Config
    supports_batching = True  # if not, it runs one sequence at a time

    @property
    def module(self) -> nn.Module:
        """The model as its user knows it."""
        raise NotImplementedError

    @property
    def blocks(self) -> list[Any]:
        """The decoder layers, in order."""
        raise NotImplementedError

    @property
    def root(self) -> torch.device:
        """The device of everything outside the blocks."""
        raise NotImplementedError

    @property
    def max_seq_length(self) -> int:
        """The longest sequence the model takes. Setting it empties the cache."""
        return getattr(self.module, "_max_seq_length", self.config.block_size)

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        check_length(length, self.config)
        self.clear_kv_cache()
        vars(self.module)["_max_seq_length"] = length
        self._build_rotary_tables()

    def kv_cache_specs(self) -> list[KVCacheSpec]:
        """Describe each block's cache."""
        raise NotImplementedError

    def require_native(self, feature: str) -> "GPT":
        """Return this model as a `GPT`, or refuse a feature that only native families have."""
        raise NotImplementedError

    def clear_kv_cache(self) -> None:
        """Free the cache."""
        self.check_cache_is_free()

    def acquire_kv_cache(
        self, holder: object, num_pages: Mapping[str, int], stage_starts: Collection[int] = ()
    ) -> None:
        """Allocate a cache for an engine, with so many pages for each cache group, and stages from these blocks on.

        Nobody else may use the cache until `release_kv_cache`, or until `holder` is garbage.
        """
        self.clear_kv_cache()
        self._allocate_kv_cache(num_pages, stage_starts)
        vars(self.module)["_cache_lease"] = _CacheLease(holder)

    def rebuild_kv_cache(self, num_pages: Mapping[str, int], stage_starts: Collection[int]) -> None:
        """Allocate the engine's cache again, if a change to the blocks has disturbed it."""

    def release_kv_cache(self) -> None:
        """Free the engine's cache, and let others use the model's cache again."""
        vars(self.module).pop("_cache_lease", None)
        self.clear_kv_cache()

    def check_cache_is_free(self) -> None:
        """Raise if an engine is using the cache."""
        lease = vars(self.module).get("_cache_lease")
        if lease is not None and lease.holder() is not None:
            raise LitgenError("An open LLM is using this model's cache. Call its close() first.")

    def _allocate_kv_cache(self, num_pages: Mapping[str, int], stage_starts: Collection[int] = ()) -> None:
        """Do nothing, for a model that allocates its own cache."""

    def _build_rotary_tables(self) -> None:
        """Do nothing, for a model that computes its own angles."""


def check_length(length: int, config: Config) -> None:
    """Refuse a `max_seq_length` that the model cannot take."""
    if isinstance(length, int):
        config.check_dynamic_rope(length)
    if not isinstance(length, int) or not 1 <= length <= config.block_size:
        raise LitgenError(f"max_seq_length is {length!r}, but this model takes from 1 to {config.block_size} tokens.")

"""What placement and the engine need of a model: ours, or one of transformers'."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from litgen.errors import LitgenError
from litgen.model.config import Config
from litgen.model.kv_cache import KVCacheSpec

if TYPE_CHECKING:
    from litgen.model.gpt import GPT

# By module, the engine that is using its cache. Kept outside the models, so that a copy of one is free.
_BORROWERS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


class Decoder:
    config: Config
    supports_batching = True  # if not, it runs one sequence at a time

    @property
    def module(self) -> nn.Module:
        """The model as its user knows it."""
        raise NotImplementedError

    @property
    def blocks(self) -> list[Any]:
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
        self.check_cache_is_free()

    def acquire_kv_cache(self, borrower: object, pools: Mapping[str, int]) -> None:
        """Hand fresh pools to an engine, until `release_kv_cache` or until the engine is garbage."""
        self.clear_kv_cache()
        self._build_pools(pools)
        _BORROWERS[self.module] = weakref.ref(borrower)

    def rebuild_kv_cache(self, pools: Mapping[str, int]) -> None:
        """For the borrower: build the pools anew if a change to the blocks has disturbed them."""

    def release_kv_cache(self) -> None:
        _BORROWERS.pop(self.module, None)
        self.clear_kv_cache()

    def check_cache_is_free(self) -> None:
        if self.module in _BORROWERS and _BORROWERS[self.module]() is not None:
            raise LitgenError("An open LLM is using this model's cache. Call its close() first.")

    def _build_pools(self, pools: Mapping[str, int]) -> None:
        """`pools` gives the pages for each kind of block."""

    def _build_rotary_tables(self) -> None:
        pass


def check_length(length: int, config: Config) -> None:
    if isinstance(length, int):
        config.check_dynamic_rope(length)
    if not isinstance(length, int) or not 1 <= length <= config.block_size:
        raise LitgenError(f"max_seq_length is {length!r}, but this model takes from 1 to {config.block_size} tokens.")

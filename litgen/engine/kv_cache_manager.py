"""One view of the caches of all groups of layers. A prefix is reusable where every group has it."""

from collections.abc import Mapping

from litgen.engine.cache_managers import (
    CacheManager,
    CacheSlots,
    FullAttentionManager,
    RecurrentStateManager,
    SlidingWindowManager,
)
from litgen.engine.config import SchedulerConfig
from litgen.engine.page_pool import PagePool
from litgen.engine.request import Request
from litgen.model.kv_cache import FullAttentionSpec, KVCacheSpec, RecurrentStateSpec, SlidingWindowSpec
from litgen.ops.batch import PAGE_SIZE, pages_for

# What a pool that takes memory as it is used keeps for reuse.
_PAGES_KEPT = pages_for(4096)
_STATES_KEPT = 16


def _pool(num_pages: int, num_kept: int, config: SchedulerConfig) -> PagePool:
    return PagePool(num_pages, num_pages if config.is_preallocated else num_kept)


def _other_managers(groups: Mapping[KVCacheSpec, int], config: SchedulerConfig) -> list[CacheManager]:
    """Build the manager for each group besides full attention, in the order of their page tables."""
    managers: list[CacheManager] = []
    for spec, num_pages in sorted(groups.items(), key=lambda item: item[0].page_table_column):
        match spec:
            case SlidingWindowSpec():
                pool = _pool(num_pages, _PAGES_KEPT, config)
                managers.append(SlidingWindowManager(spec, pool, config.prefix_cache, config.max_batch_tokens))
            case RecurrentStateSpec():
                managers.append(RecurrentStateManager(_pool(num_pages, _STATES_KEPT, config), config.prefix_cache))
            case FullAttentionSpec() if spec.group == FullAttentionSpec.group:
                pass
            case _:
                raise TypeError(f"There is no cache manager for {type(spec).__name__}.")
    return managers


class KVCacheManager:
    def __init__(self, config: SchedulerConfig) -> None:
        # Every model has this one, even with no full attention: its hashes are how shared prefixes are noticed.
        self.full = FullAttentionManager(_pool(config.num_pages, _PAGES_KEPT, config), config.prefix_cache)
        self.managers: list[CacheManager] = [self.full, *_other_managers(config.cache_groups, config)]

    @property
    def usage(self) -> float:
        """The fraction of the pages that requests hold."""
        return 1 - self.full.pool.num_free / self.full.pool.num_pages

    def num_uncached_tokens(self, request: Request) -> int:
        """Estimate the tokens that a waiting request would have to compute."""
        return request.num_tokens - len(self.full.cached_pages(request)) * PAGE_SIZE

    def admit(self, request: Request) -> bool:
        """Give a request its cached prefix and pages for the rest of its tokens, if every group has room."""
        num_shared = len(self.full.cached_pages(request))
        num_reused = num_shared
        while num_reused and not all(manager.has_prefix(request, num_reused) for manager in self.managers):
            num_reused -= 1
        if not all(manager.can_admit(request, num_reused, num_shared) for manager in self.managers):
            return False
        for manager in self.managers:
            manager.admit(request, num_reused, num_shared)
        request.num_computed_tokens = num_reused * PAGE_SIZE
        return True

    def assign_slots(self, request: Request, start: int, end_with_draft: int) -> CacheSlots:
        slots = CacheSlots()
        for manager in self.managers:
            manager.assign_slots(request, start, end_with_draft, slots)
        return slots

    def free_skipped(self) -> None:
        for manager in self.managers:
            manager.free_skipped()

    def free(self, request: Request) -> None:
        for manager in self.managers:
            manager.free(request)

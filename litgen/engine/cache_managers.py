"""The bookkeeping for each kind of `KVCacheSpec`: which pages a request holds, and which can be reused.

Only full attention can run short in mid-request. The others admit a request only with room for the most that it will
ever hold, and take back what a step is done with when the next is scheduled, since steps pass every stage in order.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from litgen.engine.page_pool import PagePool
from litgen.engine.request import Request
from litgen.model.kv_cache import SlidingWindowSpec
from litgen.ops.batch import PAGE_SIZE, pages_for

NO_PAGE = -1
_TEMPLATE_TAIL = 8  # tokens that open an answer, which the next turn's prompt may spell differently
_SEQUENCES_KEPT = 4  # a pool that takes memory as it is used may keep so many of the longest sequence for reuse


class StateSlots(NamedTuple):
    read: int  # the slot that holds the state so far, or `NO_PAGE` before the first token
    writes: dict[int, int]  # by the sequence's length: the slot that gets the state at that length


@dataclass
class CacheSlots:
    """Where one request's tokens of a step read and write the cache."""

    page_tables: list[Sequence[int]] = field(default_factory=list)  # by `KVCacheSpec.page_table_column`
    states: StateSlots | None = None


class CacheManager(Protocol):
    """Manages the pages of one group of layers. `num_shared` counts a prompt's pages that full attention has."""

    pool: PagePool

    def has_prefix(self, request: Request, num_pages: int) -> bool:
        """Tell whether the request could start after this many pages."""

    def can_admit(self, request: Request, num_reused: int, num_shared: int) -> bool: ...

    def admit(self, request: Request, num_reused: int, num_shared: int) -> None: ...

    def assign_slots(self, request: Request, start: int, end_with_draft: int, slots: CacheSlots) -> None:
        """Fill in this group's part of `slots`, for tokens from `start` that have just been counted as computed."""

    def free_skipped(self) -> None:
        """Take back what the steps scheduled so far are done with."""

    def free(self, request: Request) -> None: ...


class FullAttentionManager:
    """Gives a request a page for every 32 tokens, and shares full pages between requests with the same prefix."""

    def __init__(self, pool: PagePool, prefix_cache: bool) -> None:
        self.pool = pool
        self.page_tables: dict[Request, array[int]] = {}  # not lists, since every step copies them whole
        self._prefix_cache = prefix_cache
        self._num_published: dict[Request, int] = {}  # pages that were offered for reuse

    def cached_pages(self, request: Request) -> list[int]:
        """Find the longest run of the prompt's pages that is cached, short of the first token that needs logits."""
        pages: list[int] = []
        if not self._prefix_cache:
            return pages
        for index in range(request.first_logits_position // PAGE_SIZE):
            page = self.pool.find(request.page_hash(index))
            if page is None:
                break
            pages.append(page)
        return pages

    def has_prefix(self, request: Request, num_pages: int) -> bool:
        return self.pool.find(request.page_hash(num_pages - 1)) is not None

    def can_admit(self, request: Request, num_reused: int, num_shared: int) -> bool:
        reused = (self.pool.find(request.page_hash(index)) for index in range(num_reused))
        num_needed = pages_for(request.num_tokens) - sum(page in self.pool.ref_counts for page in reused)
        # A page to spare for each running request, or one would soon be preempted.
        return num_needed + len(self.page_tables) <= self.pool.num_free

    def admit(self, request: Request, num_reused: int, num_shared: int) -> None:
        reused = [self.pool.get_cached(request.page_hash(index)) for index in range(num_reused)]
        self.page_tables[request] = array("i", reused)
        self._num_published[request] = num_reused
        self.grow(request, request.num_tokens)

    def num_missing(self, request: Request, num_tokens: int) -> int:
        """Count the pages that the request lacks to hold so many tokens."""
        return max(0, pages_for(num_tokens) - len(self.page_tables[request]))

    def max_tokens(self, request: Request) -> int:
        """Count the tokens that the request could hold, if it took every free page."""
        return (len(self.page_tables[request]) + self.pool.num_free) * PAGE_SIZE

    def grow(self, request: Request, num_tokens: int) -> None:
        page_table = self.page_tables[request]
        while len(page_table) * PAGE_SIZE < num_tokens:
            page_table.append(self.pool.allocate())

    def assign_slots(self, request: Request, start: int, end_with_draft: int, slots: CacheSlots) -> None:
        self._publish(request)
        slots.page_tables.append(self.page_tables[request][: pages_for(end_with_draft)])

    def free_skipped(self) -> None:
        """Do nothing, since every page is needed to the end."""

    def free(self, request: Request) -> None:
        self._publish(request)
        del self._num_published[request]
        page_table = self.page_tables.pop(request)
        self.pool.max_evictable = max(self.pool.max_evictable, _SEQUENCES_KEPT * len(page_table))
        self.pool.free(page_table)

    def _publish(self, request: Request) -> None:
        if not self._prefix_cache:
            return
        for index in range(self._num_published[request], request.num_full_pages):
            self.pool.cache(self.page_tables[request][index], request.page_hash(index))
            self._num_published[request] = index + 1


class SlidingWindowManager:
    """Frees the pages that fall behind a request's window."""

    def __init__(self, spec: SlidingWindowSpec, pool: PagePool, prefix_cache: bool, max_batch_tokens: int) -> None:
        self.pool = pool
        self._spec = spec
        self._prefix_cache = prefix_cache
        self._num_reservable = pool.num_pages - pages_for(max_batch_tokens)
        self._page_tables: dict[Request, list[int]] = {}  # `NO_PAGE` behind the window
        self._advanced: list[Request] = []

    def _first_page(self, position: int) -> int:
        """Return the first page that a token at this position reads."""
        return max(0, position - self._spec.window + 1) // PAGE_SIZE

    def has_prefix(self, request: Request, num_pages: int) -> bool:
        needed = reversed(range(self._first_page(num_pages * PAGE_SIZE), num_pages))
        return all(self.pool.find(request.page_hash(index)) is not None for index in needed)

    def can_admit(self, request: Request, num_reused: int, num_shared: int) -> bool:
        num_reserved = sum(self._spec.max_pages_held(each.max_length) for each in (*self._page_tables, request))
        return num_reserved <= self._num_reservable

    def admit(self, request: Request, num_reused: int, num_shared: int) -> None:
        first = self._first_page(num_reused * PAGE_SIZE)
        reused = [self.pool.get_cached(request.page_hash(index)) for index in range(first, num_reused)]
        self._page_tables[request] = [NO_PAGE] * first + reused

    def assign_slots(self, request: Request, start: int, end_with_draft: int, slots: CacheSlots) -> None:
        page_table = self._page_tables[request]
        num_pages = pages_for(end_with_draft)
        page_table += [self.pool.allocate() for _ in range(num_pages - len(page_table))]
        self._advanced.append(request)
        self._publish(request)
        slots.page_tables.append(page_table[:num_pages])

    def free_skipped(self) -> None:
        for request in self._advanced:
            if request not in self._page_tables:
                continue
            self._publish(request)
            page_table = self._page_tables[request]
            first = self._first_page(request.num_computed_tokens)
            self.pool.free([page for page in reversed(page_table[:first]) if page != NO_PAGE])
            page_table[:first] = [NO_PAGE] * first
        self._advanced = []

    def free(self, request: Request) -> None:
        self._publish(request)
        self.pool.free([page for page in self._page_tables.pop(request) if page != NO_PAGE])

    def _publish(self, request: Request) -> None:
        if not self._prefix_cache:
            return
        page_table = self._page_tables[request]
        for index in reversed(range(request.num_full_pages)):
            if page_table[index] == NO_PAGE or self.pool.is_cached(page_table[index]):
                break
            self.pool.cache(page_table[index], request.page_hash(index))


@dataclass
class _RequestStates:
    own_slot: int
    latest_slot: int  # holds the state so far: its own slot, a snapshot, or `NO_PAGE` before the first token
    snapshot_lengths: set[int]  # lengths of the prompt that are worth a snapshot
    answer_hash: bytes = b""  # names its last snapshot of the answer


class _Snapshot(NamedTuple):
    request: Request
    length: int
    slot: int


class RecurrentStateManager:
    """Gives a request one state. A state cannot be rewound, so a prefix is reusable only where there is a snapshot.

    Snapshots are taken at the end of a page: near the end of a prompt, where prompts that share a beginning part, and
    at the latest page of an answer. A draft is never taken into a state: its accepted tokens are fed again.
    """

    def __init__(self, pool: PagePool, prefix_cache: bool) -> None:
        self.pool = pool
        self._prefix_cache = prefix_cache
        self._states: dict[Request, _RequestStates] = {}
        self._new_snapshots: list[_Snapshot] = []  # written by the step being scheduled
        self._read_snapshots: list[int] = []  # read by it

    def has_prefix(self, request: Request, num_pages: int) -> bool:
        return self.pool.find(request.page_hash(num_pages - 1)) is not None

    def can_admit(self, request: Request, num_reused: int, num_shared: int) -> bool:
        for other, length, _ in self._new_snapshots:
            if length <= num_shared * PAGE_SIZE and other.token_ids[:length] == request.token_ids[:length]:
                return False  # it waits a step for this snapshot, since a step cannot read what it writes
        return self.pool.num_free >= 2

    def admit(self, request: Request, num_reused: int, num_shared: int) -> None:
        latest = self.pool.get_cached(request.page_hash(num_reused - 1)) if num_reused else NO_PAGE
        near_the_end = (request.num_prompt_tokens - _TEMPLATE_TAIL) // PAGE_SIZE * PAGE_SIZE
        self._states[request] = _RequestStates(self.pool.allocate(), latest, {num_shared * PAGE_SIZE, near_the_end})

    def assign_slots(self, request: Request, start: int, end_with_draft: int, slots: CacheSlots) -> None:
        states = self._states[request]
        end = request.num_computed_tokens
        writes = {end: states.own_slot}
        for length in self._snapshot_lengths(request, end):
            if start < length <= end and self.pool.num_free:
                writes[length] = self.pool.allocate()
                self._new_snapshots.append(_Snapshot(request, length, writes[length]))
        slots.states = StateSlots(states.latest_slot, writes)

        if states.latest_slot not in (NO_PAGE, states.own_slot):
            self._read_snapshots.append(states.latest_slot)
        states.latest_slot = writes[end]
        if states.latest_slot != states.own_slot:
            self.pool.incref(states.latest_slot)

    def _snapshot_lengths(self, request: Request, end: int) -> set[int]:
        if not self._prefix_cache:
            return set()
        lengths = self._states[request].snapshot_lengths
        latest_page_end = end // PAGE_SIZE * PAGE_SIZE
        if latest_page_end > request.num_prompt_tokens:
            return lengths | {latest_page_end}
        return lengths

    def free_skipped(self) -> None:
        self.pool.free(self._read_snapshots)
        for request, length, slot in self._new_snapshots:
            if length <= request.num_tokens:
                page_hash = request.page_hash(length // PAGE_SIZE - 1)
                if length > request.num_prompt_tokens and request in self._states:
                    self.pool.evict(self._states[request].answer_hash)
                    self._states[request].answer_hash = page_hash
                self.pool.cache(slot, page_hash)
            self.pool.free([slot])
        self._new_snapshots = []
        self._read_snapshots = []

    def free(self, request: Request) -> None:
        states = self._states.pop(request)
        self.pool.free(list({states.own_slot, states.latest_slot} - {NO_PAGE}))

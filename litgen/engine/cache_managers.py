"""The caches of blocks that do not keep every key: those with a sliding window, and those with a recurrent state.

Neither runs short in mid-request, because each admits a request only with room for the most that it will ever hold.
What a step is done with is given back when the next is scheduled, since steps pass every stage in order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from litgen.engine.page_pool import Pages
from litgen.engine.request import Request
from litgen.ops.batch import PAGE_SIZE, pages_for
from litgen.planner.memory_estimate import window_pages

_TEMPLATE_TAIL = 8  # tokens that open an answer, which the next turn's prompt may spell differently


class Windows:
    def __init__(self, pages: Pages, window: int, step_tokens: int, reuse: bool) -> None:
        self.pages, self._window, self._reuse = pages, window, reuse
        self._unreserved = pages.count - pages_for(step_tokens)
        self._tables: dict[Request, list[int]] = {}  # -1 for the pages behind the window
        self._moved: list[Request] = []

    def _first(self, position: int) -> int:
        """The first page that a token at this position reads."""
        return max(0, position - self._window + 1) // PAGE_SIZE

    def _reserved(self, requests: Iterable[Request]) -> int:
        return sum(window_pages(self._window, request.max_length) for request in requests)

    def has_prefix(self, request: Request, pages: int) -> bool:
        needed = reversed(range(self._first(pages * PAGE_SIZE), pages))
        return all(self.pages.find(request.page_key(index)) is not None for index in needed)

    def admits(self, request: Request, shared: int) -> bool:
        return self._reserved([*self._tables, request]) <= self._unreserved

    def admit(self, request: Request, reused: int, shared: int) -> None:
        first = self._first(reused * PAGE_SIZE)
        found = [self.pages.share(request.page_key(index)) for index in range(first, reused)]
        self._tables[request] = [-1] * first + found

    def table(self, request: Request, end: int) -> list[int]:
        """For a chunk that reaches `end`."""
        table = self._tables[request]
        table += [self.pages.take() for _ in range(pages_for(end) - len(table))]
        self._moved.append(request)
        self._publish(request)
        return table[: pages_for(end)]

    def settle(self) -> None:
        for request in filter(self._tables.__contains__, self._moved):
            self._publish(request)
            table, first = self._tables[request], self._first(request.scheduled)
            self.pages.release([page for page in reversed(table[:first]) if page >= 0])
            table[:first] = [-1] * first
        self._moved = []

    def release(self, request: Request) -> None:
        self._publish(request)
        self.pages.release([page for page in self._tables.pop(request) if page >= 0])

    def _publish(self, request: Request) -> None:
        table = self._tables[request]
        for index in reversed(range(request.full_pages * self._reuse)):
            if table[index] < 0 or self.pages.is_published(table[index]):
                break
            self.pages.publish(table[index], request.page_key(index))


@dataclass
class _Slots:
    own: int
    latest: int  # holds the state so far: its own slot, a snapshot, or -1 before the first token
    wanted: set[int]  # lengths of the prompt that are worth a snapshot
    rolling: bytes = b""  # names its last snapshot of the answer


@dataclass
class States:
    """A state cannot be rewound, so a prefix is reusable only where a snapshot was taken, at the end of a page.

    They are taken near the end of a prompt, where prompts that share a beginning part, and at the latest page of an
    answer. A draft is never taken into a state: its accepted tokens are fed again with the next step.
    """

    pages: Pages
    reuse: bool
    _slots: dict[Request, _Slots] = field(default_factory=dict)
    _taken: list[tuple[Request, int, int]] = field(default_factory=list)  # in this step: a length and its snapshot
    _read: list[int] = field(default_factory=list)

    def has_prefix(self, request: Request, pages: int) -> bool:
        return self.pages.find(request.page_key(pages - 1)) is not None

    def admits(self, request: Request, shared: int) -> bool:
        """It waits a step for a snapshot that it could use, since a step cannot read what it writes."""
        usable = ((other, length) for other, length, _ in self._taken if length <= shared * PAGE_SIZE)
        return self.pages.available >= 2 and not any(o.tokens[:n] == request.tokens[:n] for o, n in usable)

    def admit(self, request: Request, reused: int, shared: int) -> None:
        latest = self.pages.share(request.page_key(reused - 1)) if reused else -1
        wanted = {shared * PAGE_SIZE, (request.prompt_length - _TEMPLATE_TAIL) // PAGE_SIZE * PAGE_SIZE}
        self._slots[request] = _Slots(self.pages.take(), latest, wanted)

    def advance(self, request: Request, start: int, end: int) -> tuple[int, dict[int, int]]:
        """The slot to start from, and by length the slots to write, for these tokens."""
        slots, writes = self._slots[request], {end: self._slots[request].own}
        newest = end // PAGE_SIZE * PAGE_SIZE
        for length in slots.wanted | {newest * (newest > request.prompt_length)} if self.reuse else ():
            if start < length <= end and self.pages.available:
                writes[length] = self.pages.take()
                self._taken.append((request, length, writes[length]))
        read, slots.latest = slots.latest, writes[end]
        if read not in (-1, slots.own):
            self._read.append(read)
        if slots.latest != slots.own:
            self.pages.hold(slots.latest)
        return read, writes

    def settle(self) -> None:
        self.pages.release(self._read)
        for request, length, slot in self._taken:
            if length <= len(request.tokens):
                key = request.page_key(length // PAGE_SIZE - 1)
                if length > request.prompt_length and request in self._slots:
                    self.pages.forget(self._slots[request].rolling)
                    self._slots[request].rolling = key
                self.pages.publish(slot, key)
            self.pages.release([slot])
        self._taken, self._read = [], []

    def release(self, request: Request) -> None:
        slots = self._slots.pop(request)
        self.pages.release(list({slots.own, slots.latest} - {-1}))

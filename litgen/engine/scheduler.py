"""Which tokens run in the next step. Plain Python, with no tensors.

Steps pass every stage in the order they were scheduled, and a step writes all its keys before it reads any. So a page
can be shared as soon as the step that fills it is scheduled, and given away while an earlier step still reads it.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from litgen.engine.cache_managers import States, Windows
from litgen.engine.page_pool import Pages
from litgen.engine.request import Request
from litgen.ops.batch import PAGE_SIZE, pages_for

_SMALLEST_SHARE = 64  # prompts are not spread over micro-batches in smaller pieces than this
_IDLE_STATES = 16
_OVERTAKE_SCAN = 64  # waiting requests that are considered for going first
_IDLE_TOKENS, _IDLE_SEQUENCES = 4096, 4  # what a cache that grows with use keeps for reuse: the larger of these


@dataclass(frozen=True)
class Limits:
    pages: int
    sequences: int
    step_tokens: int
    draft_tokens: int = 0  # steps with fewer tokens than this are filled up with drafts
    micro_batches: int = 1
    prefix_cache: bool = True
    run_ahead: bool = False  # a step may be scheduled before the tokens that it continues from are read
    preallocated: bool = True  # if not, pages cost memory once they are used
    window: int = 0  # of sliding blocks, if there are any
    window_pages: int = 0
    states: int = 0  # slots of recurrent blocks, if there are any
    longrope_threshold: int = 0  # as in `Config`
    scored_tokens: int = 256  # the most prompt tokens that get logits in a step


@dataclass(frozen=True)
class Chunk:
    """One request's part of a step."""

    request: Request
    start: int
    tokens: list[int]  # a negative one is unread: -1 stands for the first that the step before draws, and so on
    scored: int  # how many of the last tokens need logits
    draws: int  # after how many of those a token is drawn; all of them but the first are guesses
    tables: list[list[int]]  # of pages, for each group of blocks
    states: tuple[int, dict[int, int]] | None  # the slot to start from, and by length the slots to write
    angle_offset: int
    preemptions: int

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) + 1 - self.draws :]

    @property
    def is_stale(self) -> bool:
        return self.request.done or self.request.preemptions != self.preemptions


def _may_overtake(request: Request, num_tokens: int, ahead: Request, tokens_ahead: int) -> bool:
    """Tell whether a prompt with `num_tokens` still to read should go before an older one."""
    return 2 * num_tokens <= tokens_ahead or (ahead.is_bulk and not request.is_bulk)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; the oldest is never preempted, so every request gets its turn
        self._steps = 0
        self._num_overtakes = 0  # since the head of the queue was last admitted
        self.restart(limits)

    def restart(self, limits: Limits) -> None:
        """Forget what the cache holds. Running requests will be computed again from their tokens."""
        for request in reversed(self.running):
            self._requeue(request)
        self.running = []
        self.limits = limits

        def pool(count: int, idle: int = pages_for(_IDLE_TOKENS)) -> Pages:
            return Pages(count, count if limits.preallocated else idle)

        self.pages, self.windows, self.states = pool(limits.pages), None, None
        if limits.window:
            self.windows = Windows(pool(limits.window_pages), limits.window, limits.step_tokens, limits.prefix_cache)
        if limits.states:
            self.states = States(pool(limits.states, _IDLE_STATES), limits.prefix_cache)
        self.groups: list[Windows | States] = [group for group in (self.windows, self.states) if group is not None]

    def schedule(self) -> list[Chunk]:
        self.retire()
        self._admit_short_requests()
        self._steps += 1
        return self._with_prompts(self._decodes())

    def schedule_after(self, unread: list[Chunk]) -> list[Chunk]:
        """The step that continues one whose tokens are still on the device, if none of its requests needs them."""
        self.retire()
        self._admit_short_requests()
        drawing = [chunk for chunk in unread if chunk.draws]
        going = {
            chunk.request: -1 - index
            for index, chunk in enumerate(drawing)
            if not chunk.is_stale and chunk.start + len(chunk.tokens) + 1 < chunk.request.horizon
        }
        spare = self._draft_rows(len(going))
        if not going or len(going) > self._share() or any(chunk.draft for chunk in drawing):
            return []
        if any(
            request.needs_history or (spare > 0 and request.drafter.propose(request.tokens, 1)) for request in going
        ):
            return []
        growing = [request for request in going if len(request.pages) * PAGE_SIZE <= request.scheduled]
        if len(growing) > self.pages.available or any(map(self._is_ready, self.running)):
            return []
        self._steps += 1
        for request in growing:
            request.pages.append(self.pages.take())
        return self._with_prompts([self._chunk(request, 1, [token]) for request, token in going.items()])

    def _with_prompts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Fill the rest of the step with prompts, oldest first, after giving up to half of it to much shorter ones."""
        budget = self._prompt_budget(self.limits.step_tokens - sum(len(chunk.tokens) for chunk in chunks))
        scorable = self.limits.scored_tokens
        prefills = deque(self._prefills())

        def add(request: Request, max_tokens: int, max_scored: int) -> None:
            nonlocal budget, scorable
            unscored = max(0, request.first_scored - request.scheduled)
            chunks.append(self._chunk(request, min(request.pending, max_tokens, unscored + max_scored), []))
            budget -= len(chunks[-1].tokens)
            scorable -= chunks[-1].scored

        if len(prefills) > 1:
            oldest = prefills[0]
            reserved = min(oldest.pending, -(-budget // 2))
            reserved_scored = -(-scorable // 2)
            for request in sorted(list(prefills)[1:], key=lambda request: request.pending):
                has_room = budget > reserved and scorable > reserved_scored
                if has_room and _may_overtake(request, request.pending, oldest, oldest.pending):
                    prefills.remove(request)
                    add(request, budget - reserved, scorable - reserved_scored)
        while budget > 0 and scorable > 0 and (later := prefills.popleft() if prefills else self._admit_next()):
            add(later, budget, scorable)
        return chunks

    def _prefills(self) -> list[Request]:
        """List the running requests whose prompts are still being read, oldest first."""
        return [request for request in self.running if request.pending > 0 and not self._is_ready(request)]

    def _admit_short_requests(self) -> None:
        """Admit requests ahead of their turn if they would otherwise wait for long prompts or a bulk call.

        It may preempt, so it has to run before any of the step is scheduled.
        """
        while self.waiting and self._num_overtakes < self.limits.sequences:
            request = self._next_short_request()
            if request is None:
                return
            while not self._admit(request):
                if (victim := self._bulk_victim()) is None:
                    return
                self._preempt(victim)
            self._num_overtakes += 1

    def _next_short_request(self) -> Request | None:
        head = self.waiting[0]
        free_slots = self.limits.sequences - len(self.running)
        may_preempt = self._bulk_victim() is not None
        if not free_slots and not may_preempt:
            return None
        prefills = self._prefills()
        ahead = prefills[0] if prefills else head
        tokens_ahead = ahead.pending if prefills else self._num_uncached(head)
        candidates = islice((r for r in self.waiting if not r.is_bulk and not r.done), _OVERTAKE_SCAN)
        sizes = {request: self._num_uncached(request) for request in candidates}
        for request in sorted(sizes, key=sizes.__getitem__):
            size = sizes[request]
            if sum(other.pending for other in prefills if other.pending <= size) >= self.limits.step_tokens // 2:
                return None  # shorter ones fill its half of the step already
            takes_heads_slot = free_slots < 2 and request is not head and not head.is_bulk
            if takes_heads_slot or self._awaits_prefix(request, size, prefills):
                continue
            if _may_overtake(request, size, ahead, tokens_ahead) or (may_preempt and not free_slots):
                return request
        return None

    def _num_uncached(self, request: Request) -> int:
        self._set_angles(request)
        return len(request.tokens) - len(self._cached_prefix(request)) * PAGE_SIZE

    def _awaits_prefix(self, request: Request, num_uncached: int, prefills: list[Request]) -> bool:
        """Tell whether a running prompt is about to compute the next page that this request could reuse."""
        index = (len(request.tokens) - num_uncached) // PAGE_SIZE
        if not self.limits.prefix_cache or index >= request.first_scored // PAGE_SIZE:
            return False
        others = (other for other in prefills if index < len(other.tokens) // PAGE_SIZE)
        return any(other.page_key(index) == request.page_key(index) for other in others)

    def _bulk_victim(self) -> Request | None:
        """Return the youngest request of a bulk call, if such calls hold most of the batch."""
        bulk = [request for request in self.running if request.is_bulk]
        return bulk[-1] if len(bulk) > max(1, len(self.running) // 2) else None

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self._release(request)
        self._requeue(request)

    def retire(self) -> None:
        """Take back what the last step is done with, and all that ended requests hold."""
        for group in self.groups:
            group.settle()
        for request in [request for request in self.running if request.done or request.is_past_horizon]:
            self.running.remove(request)
            self._release(request)
            if not request.done:
                self._requeue(request)
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()

    def _decodes(self) -> list[Chunk]:
        """One token each, and drafts, for this micro-batch's share of the requests that are generating."""
        share, ready = self._share(), list(filter(self._is_ready, self.running))
        if ready and ready[-1] is self.running[-1] and self._lacks_a_page(ready[-1]) and not self.pages.available:
            ready.pop()  # it has nobody to preempt, and must not use up the turn of one who could finish
        if len(ready) > share:
            longest_waiting = set(sorted(ready, key=lambda request: request.last_step)[:share])
            ready = [request for request in ready if request in longest_waiting]
        chunks, room = [], self.limits.step_tokens - len(ready)  # beyond a token each
        for request in ready:
            if request.pages and self._make_room(request):
                count = min(request.pending, 1 + room)
                draft = self._draft(request, min(self._draft_rows(len(ready)), 1 + room - request.pending))
                chunks.append(self._chunk(request, count, draft))
                room -= count - 1 + len(draft)
        return chunks

    def _is_ready(self, request: Request) -> bool:
        """Whether it is due a decode step. With recurrent blocks, that begins with the draft it last accepted."""
        is_answering = request.scheduled >= request.prompt_length
        return request.pending == 1 or (is_answering and 1 < request.pending <= self.limits.draft_tokens)

    def _share(self) -> int:
        generating = sum(request.pending < 1 or self._is_ready(request) for request in self.running)
        return min(-(-generating // self.limits.micro_batches), self.limits.step_tokens)

    def _draft_rows(self, requests: int) -> int:
        """For each of so many requests in a step."""
        return min(self.limits.draft_tokens, self.limits.step_tokens) // max(requests, 1) - 1

    @staticmethod
    def _lacks_a_page(request: Request) -> bool:
        return len(request.pages) < pages_for(len(request.tokens))

    def _make_room(self, request: Request) -> bool:
        while self._lacks_a_page(request):
            if self.pages.available:
                request.pages.append(self.pages.take())
            elif self.running[-1] is request:
                return False
            else:
                self._preempt(self.running[-1])
        return True

    def _draft(self, request: Request, most: int) -> list[int]:
        room = (len(request.pages) + self.pages.available) * PAGE_SIZE
        most = min(most, request.horizon - 1 - len(request.tokens), room - len(request.tokens))
        if most <= 0 or request.guide is not None:
            return []
        draft = request.drafter.propose(request.tokens, most)
        while len(request.pages) < pages_for(len(request.tokens) + len(draft)):
            request.pages.append(self.pages.take())
        return draft

    def _prompt_budget(self, room: int) -> int:
        if self.limits.micro_batches == 1:
            return room
        admissible = islice(self.waiting, self.limits.sequences - len(self.running))
        backlog = sum(max(request.pending, 0) for request in (*self.running, *admissible))
        return min(room, max(_SMALLEST_SHARE, -(-backlog // self.limits.micro_batches)))

    def _admit_next(self) -> Request | None:
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()
        if not self.waiting or not self._admit(self.waiting[0]):
            return None
        self._num_overtakes = 0
        return self.running[-1]

    def _admit(self, request: Request) -> bool:
        """Move a waiting request into the batch, if there is room for it."""
        if len(self.running) >= self.limits.sequences:
            return False
        self._set_angles(request)
        found = self._cached_prefix(request)
        reused = next((n for n in range(len(found), 0, -1) if all(g.has_prefix(request, n) for g in self.groups)), 0)
        needed = pages_for(len(request.tokens)) - sum(map(self.pages.is_held, found[:reused]))
        # A page to spare for each, or it would soon be preempted.
        if needed + len(self.running) > self.pages.available or not all(
            g.admits(request, len(found)) for g in self.groups
        ):
            return False
        request.pages = [self.pages.share(request.page_key(index)) for index in range(reused)]
        request.pages += [self.pages.take() for _ in range(pages_for(len(request.tokens)) - reused)]
        request.published, request.scheduled = reused, reused * PAGE_SIZE
        for group in self.groups:
            group.admit(request, reused, len(found))
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _set_angles(self, request: Request) -> None:
        switch = self.limits.longrope_threshold
        offset = switch * (len(request.tokens) > switch)
        if offset != request.angle_offset:
            request.angle_offset, request.page_keys = offset, []
        request.horizon = min(request.max_length, switch + 1) if switch and not offset else request.max_length

    def _cached_prefix(self, request: Request) -> list[int]:
        found = []
        for index in range(request.first_scored // PAGE_SIZE if self.limits.prefix_cache else 0):
            if (page := self.pages.find(request.page_key(index))) is None:
                break
            found.append(page)
        return found

    def _chunk(self, request: Request, count: int, unknown: list[int]) -> Chunk:
        """The next `count` tokens, followed by a draft; or one token that is unread."""
        start, end = request.scheduled, request.scheduled + count
        request.scheduled, request.last_step = end, self._steps
        self._publish(request)
        tokens = request.tokens[start:end] + unknown
        scored = max(0, start + len(tokens) - max(start, request.first_scored))
        draws = len(tokens) - count + 1 if end >= len(request.tokens) else 0
        tables = [request.pages[: pages_for(start + len(tokens))]]
        tables += [self.windows.table(request, start + len(tokens))] if self.windows else []
        states = self.states.advance(request, start, end) if self.states else None
        return Chunk(request, start, tokens, scored, draws, tables, states, request.angle_offset, request.preemptions)

    def _publish(self, request: Request) -> None:
        while self.limits.prefix_cache and request.published < request.full_pages:
            self.pages.publish(request.pages[request.published], request.page_key(request.published))
            request.published += 1

    def _release(self, request: Request) -> None:
        self._publish(request)
        self.pages.idle_limit = max(self.pages.idle_limit, _IDLE_SEQUENCES * len(request.pages))
        self.pages.release(request.pages)
        for group in self.groups:
            group.release(request)
        request.pages = []

    def _requeue(self, request: Request) -> None:
        request.pages, request.published, request.scheduled = [], 0, 0
        request.preemptions += 1
        self.waiting.appendleft(request)

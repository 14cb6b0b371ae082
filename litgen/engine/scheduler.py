"""Choose the tokens of each step, and advance the requests by its results. Plain Python, with no tensors.

Steps pass every stage in the order they were scheduled, and a step writes all its keys before it reads any. So a page
can be shared as soon as the step that fills it is scheduled, and given away while an earlier step still reads it.
"""

import math
from collections import deque
from itertools import islice

from litgen.engine.config import SchedulerConfig
from litgen.engine.kv_cache_manager import KVCacheManager
from litgen.engine.proposer import Proposer
from litgen.engine.request import Request
from litgen.engine.scheduled import ScheduledRequest, SchedulerOutput
from litgen.errors import RequestError
from litgen.executor.io import INVALID_TOKEN, Logprobs, ModelOutput, placeholder
from litgen.ops.batch import PAGE_SIZE

_MIN_PREFILL_CHUNK = 64  # prompts are not spread over micro-batches in smaller pieces than this
_OVERTAKE_SCAN = 64  # waiting requests that are considered for going first


def _may_overtake(request: Request, num_tokens: int, ahead: Request, num_tokens_ahead: int) -> bool:
    """Tell whether a prompt with `num_tokens` still to read should go before an older one."""
    return 2 * num_tokens <= num_tokens_ahead or (ahead.is_bulk and not request.is_bulk)


def _has_nan(logprobs: Logprobs) -> bool:
    """One logit that is NaN or infinite makes all of its row's log-probabilities NaN."""
    return any(map(math.isnan, logprobs.values()))


class Scheduler:
    def __init__(self, config: SchedulerConfig, proposer: Proposer, nan_message: str = "") -> None:
        """`nan_message` is the error for a request whose logits are not numbers."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; the oldest is never preempted, so every request gets its turn
        self._proposer = proposer
        self._nan_message = nan_message
        self._num_steps = 0
        self._num_overtakes = 0  # since the head of the queue was last admitted
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.reset(config)

    def reset(self, config: SchedulerConfig) -> None:
        """Forget what the cache holds. Running requests will be computed again from their tokens."""
        while self.running:
            self._requeue(self.running.pop())
        self.config = config
        self.kv_cache = KVCacheManager(config)

    def schedule(self) -> SchedulerOutput:
        """Choose the next step: a token and maybe a draft for each decoding request, then chunks of prompts."""
        self.free_finished()
        self._admit_short_requests()
        self._num_steps += 1
        return self._add_prefills(self._schedule_decodes())

    def schedule_overlapped(self, previous: SchedulerOutput) -> SchedulerOutput:
        """Choose the step that continues `previous` before its tokens are read, or nothing if one of them is needed."""
        self.free_finished()
        self._admit_short_requests()
        sampling = [entry for entry in previous if entry.num_sampled]
        placeholders = {
            entry.request: placeholder(index)
            for index, entry in enumerate(sampling)
            if not entry.is_stale and entry.end + 1 < entry.request.recompute_at
        }
        if any(entry.draft for entry in sampling) or not self._can_overlap(list(placeholders)):
            return []
        self._num_steps += 1
        scheduled = []
        for request, token_id in placeholders.items():
            self.kv_cache.full.grow(request, request.num_computed_tokens + 1)
            scheduled.append(self._schedule_request(request, 1, [token_id]))
        return self._add_prefills(scheduled)

    def update(self, scheduled: SchedulerOutput, output: ModelOutput) -> None:
        """Hand each request of a step its results. Nothing else adds to a request's tokens."""
        sampled = iter(output.sampled_token_ids)
        row = 0
        for entry in scheduled:
            token_ids = list(islice(sampled, entry.num_sampled))
            first_sampled_row = row + entry.num_prompt_logits
            if entry.num_prompt_logits and not entry.is_stale:
                self._add_prompt_logprobs(entry.request, [output.logprobs[i] for i in range(row, first_sampled_row)])
            row += entry.num_logits
            if token_ids and not entry.is_stale:
                self._accept(entry, token_ids, [output.logprobs.get(i) for i in range(first_sampled_row, row)])

    def free_finished(self) -> None:
        """Take back what the last step is done with, and all that ended requests hold."""
        self.kv_cache.free_skipped()
        for request in [request for request in self.running if request.done or request.needs_recompute]:
            self._remove(request)
            if not request.done:
                self._requeue(request)
        self._drop_cancelled()

    # Decodes

    def _is_decoding(self, request: Request) -> bool:
        """Tell whether it is due a decode step. With recurrent blocks, that begins with the draft it last accepted."""
        num_new = request.num_uncomputed_tokens
        is_answering = request.num_computed_tokens >= request.num_prompt_tokens
        return num_new == 1 or (is_answering and 1 < num_new <= self.config.draft_token_budget)

    def _micro_batch_size(self) -> int:
        """Count the decoding requests that one step takes, so that every stage has some."""
        num_generating = sum(r.num_uncomputed_tokens < 1 or self._is_decoding(r) for r in self.running)
        return min(math.ceil(num_generating / self.config.num_micro_batches), self.config.max_batch_tokens)

    def _max_draft_length(self, num_requests: int) -> int:
        budget = min(self.config.draft_token_budget, self.config.max_batch_tokens)
        return budget // max(num_requests, 1) - 1

    def _choose_decodes(self) -> list[Request]:
        decodes = [request for request in self.running if self._is_decoding(request)]
        if decodes and decodes[-1] is self.running[-1] and not self._has_room(decodes[-1]):
            decodes.pop()  # it has nobody to preempt, and must not use up the turn of one who could finish
        size = self._micro_batch_size()
        if len(decodes) <= size:
            return decodes
        longest_waiting = set(sorted(decodes, key=lambda request: request.last_step)[:size])
        return [request for request in decodes if request in longest_waiting]

    def _schedule_decodes(self) -> SchedulerOutput:
        decodes = self._choose_decodes()
        max_draft_length = self._max_draft_length(len(decodes))
        num_spare = self.config.max_batch_tokens - len(decodes)  # beyond a token each
        scheduled = []
        for request in decodes:
            was_preempted = request not in self.kv_cache.full.page_tables
            if was_preempted or not self._make_room(request):
                continue
            num_new = min(request.num_uncomputed_tokens, 1 + num_spare)
            draft = self._draft(request, min(max_draft_length, 1 + num_spare - request.num_uncomputed_tokens))
            scheduled.append(self._schedule_request(request, num_new, draft))
            num_spare -= num_new - 1 + len(draft)
        return scheduled

    def _has_room(self, request: Request) -> bool:
        return request.num_tokens <= self.kv_cache.full.max_tokens(request)

    def _make_room(self, request: Request) -> bool:
        """Give a request pages for its tokens, preempting younger requests if need be."""
        while not self._has_room(request):
            if self.running[-1] is request:
                return False
            self._preempt(self.running[-1])
        self.kv_cache.full.grow(request, request.num_tokens)
        return True

    def _draft(self, request: Request, max_length: int) -> list[int]:
        if max_length <= 0 or request.grammar_matcher is not None:
            return []
        max_tokens = min(request.recompute_at - 1, self.kv_cache.full.max_tokens(request))
        max_length = min(max_length, max_tokens - request.num_tokens)
        if max_length <= 0:
            return []
        draft = self._proposer.propose(request, max_length)
        self.kv_cache.full.grow(request, request.num_tokens + len(draft))
        return draft

    def _can_overlap(self, requests: list[Request]) -> bool:
        if not requests or len(requests) > self._micro_batch_size():
            return False
        may_draft = self._max_draft_length(len(requests)) > 0
        for request in requests:
            if request.needs_history or (may_draft and self._proposer.propose(request, 1)):
                return False
        full = self.kv_cache.full
        num_missing = sum(full.num_missing(request, request.num_computed_tokens + 1) for request in requests)
        return num_missing <= full.pool.num_free and not any(map(self._is_decoding, self.running))

    # Prefills

    def _prefills(self) -> list[Request]:
        """List the running requests whose prompts are still being read, oldest first."""
        return [r for r in self.running if r.num_uncomputed_tokens > 0 and not self._is_decoding(r)]

    def _prefill_budget(self, scheduled: SchedulerOutput) -> int:
        """Count the prompt tokens for this step. A backlog is spread over micro-batches, to keep all stages busy."""
        num_free = self.config.max_batch_tokens - sum(len(entry.token_ids) for entry in scheduled)
        if self.config.num_micro_batches == 1:
            return num_free
        admissible = islice(self.waiting, self.config.max_batch_size - len(self.running))
        backlog = sum(max(request.num_uncomputed_tokens, 0) for request in (*self.running, *admissible))
        return min(num_free, max(_MIN_PREFILL_CHUNK, math.ceil(backlog / self.config.num_micro_batches)))

    def _add_prefills(self, scheduled: SchedulerOutput) -> SchedulerOutput:
        """Fill the rest of the step with prompts, oldest first, after giving up to half of it to much shorter ones."""
        token_budget = self._prefill_budget(scheduled)
        logits_budget = self.config.max_prompt_logits
        prefills = deque(self._prefills())

        def add(request: Request, max_tokens: int, max_logits: int) -> None:
            nonlocal token_budget, logits_budget
            num_without_logits = max(0, request.first_logits_position - request.num_computed_tokens)
            num_new = min(request.num_uncomputed_tokens, max_tokens, num_without_logits + max_logits)
            scheduled.append(self._schedule_request(request, num_new, []))
            token_budget -= num_new
            logits_budget -= scheduled[-1].num_logits

        if len(prefills) > 1:
            oldest, *younger = prefills
            reserved_tokens = min(oldest.num_uncomputed_tokens, math.ceil(token_budget / 2))
            reserved_logits = math.ceil(logits_budget / 2)
            for request in sorted(younger, key=lambda request: request.num_uncomputed_tokens):
                if token_budget <= reserved_tokens or logits_budget <= reserved_logits:
                    break
                if _may_overtake(request, request.num_uncomputed_tokens, oldest, oldest.num_uncomputed_tokens):
                    prefills.remove(request)
                    add(request, token_budget - reserved_tokens, logits_budget - reserved_logits)
        while token_budget > 0 and logits_budget > 0:
            next_request = prefills.popleft() if prefills else self._admit_next()
            if next_request is None:
                break
            add(next_request, token_budget, logits_budget)
        return scheduled

    # Admission and preemption

    def _drop_cancelled(self) -> None:
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()

    def _admit_next(self) -> Request | None:
        self._drop_cancelled()
        if not self.waiting or not self._admit(self.waiting[0]):
            return None
        self._num_overtakes = 0
        return self.running[-1]

    def _admit(self, request: Request) -> bool:
        """Move a waiting request into the batch, if there is room for it."""
        if len(self.running) >= self.config.max_batch_size:
            return False
        self._set_rope_offset(request)
        if not self.kv_cache.admit(request):
            return False
        if not request.num_preemptions:
            request.num_cached_tokens = request.num_computed_tokens
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _admit_short_requests(self) -> None:
        """Admit requests ahead of their turn if they would otherwise wait for long prompts or a bulk call.

        It may preempt, so it has to run before any of the step is scheduled.
        """
        while self.waiting and self._num_overtakes < self.config.max_batch_size:
            request = self._next_short_request()
            if request is None:
                return
            while not self._admit(request):
                if (victim := self._bulk_victim()) is None:
                    return
                self._preempt(victim)
            self._num_overtakes += 1

    def _next_short_request(self) -> Request | None:
        num_free_slots = self.config.max_batch_size - len(self.running)
        if not num_free_slots and self._bulk_victim() is None:
            return None
        head = self.waiting[0]
        prefills = self._prefills()
        ahead = prefills[0] if prefills else head
        num_tokens_ahead = ahead.num_uncomputed_tokens if prefills else self._num_uncached_tokens(head)
        candidates = islice((r for r in self.waiting if not r.is_bulk and not r.done), _OVERTAKE_SCAN)
        sizes = {request: self._num_uncached_tokens(request) for request in candidates}
        for request, size in sorted(sizes.items(), key=lambda item: item[1]):
            shorter = [other.num_uncomputed_tokens for other in prefills if other.num_uncomputed_tokens <= size]
            if sum(shorter) >= self.config.max_batch_tokens // 2:
                return None  # they fill its half of the step already
            takes_heads_slot = num_free_slots < 2 and request is not head and not head.is_bulk
            if takes_heads_slot or self._awaits_prefix(request, size, prefills):
                continue
            if not num_free_slots or _may_overtake(request, size, ahead, num_tokens_ahead):
                return request
        return None

    def _num_uncached_tokens(self, request: Request) -> int:
        self._set_rope_offset(request)
        return self.kv_cache.num_uncached_tokens(request)

    def _awaits_prefix(self, request: Request, num_uncached: int, prefills: list[Request]) -> bool:
        """Tell whether a running prompt is about to compute the next page that this request could reuse."""
        index = (request.num_tokens - num_uncached) // PAGE_SIZE
        if not self.config.prefix_cache or index >= request.first_logits_position // PAGE_SIZE:
            return False
        others = (other for other in prefills if index < other.num_tokens // PAGE_SIZE)
        return any(other.page_hash(index) == request.page_hash(index) for other in others)

    def _bulk_victim(self) -> Request | None:
        """Return the youngest request of a bulk call, if such calls hold most of the batch."""
        bulk = [request for request in self.running if request.is_bulk]
        return bulk[-1] if len(bulk) > max(1, len(self.running) // 2) else None

    def _set_rope_offset(self, request: Request) -> None:
        """With LongRoPE, choose between the rotary rows of a short sequence and those of a long one."""
        threshold = self.config.longrope_threshold
        offset = threshold if request.num_tokens > threshold else 0
        if offset != request.rope_offset:
            request.rope_offset = offset
            request.page_hashes = []
        request.recompute_at = request.max_length
        if threshold and not offset:
            request.recompute_at = min(request.max_length, threshold + 1)

    def _preempt(self, request: Request) -> None:
        self._remove(request)
        self._requeue(request)

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self.kv_cache.free(request)
        self._proposer.free(request)

    def _requeue(self, request: Request) -> None:
        self._proposer.free(request)
        request.num_computed_tokens = 0
        request.num_preemptions += 1
        self.waiting.appendleft(request)

    # One request's part of a step

    def _schedule_request(self, request: Request, num_new: int, unknown: list[int]) -> ScheduledRequest:
        """Schedule the next `num_new` tokens followed by a draft, or one token for which `unknown` is a placeholder."""
        start = request.num_computed_tokens
        request.num_computed_tokens += num_new
        request.last_step = self._num_steps
        token_ids = request.token_ids[start : start + num_new] + unknown
        end = start + len(token_ids)
        is_caught_up = request.num_uncomputed_tokens <= 0
        return ScheduledRequest(
            request=request,
            start=start,
            token_ids=token_ids,
            num_logits=max(0, end - max(start, request.first_logits_position)),
            num_sampled=len(token_ids) - num_new + 1 if is_caught_up else 0,
            slots=self.kv_cache.assign_slots(request, start, end),
            rope_offset=request.rope_offset,
            num_preemptions=request.num_preemptions,
        )

    def _add_prompt_logprobs(self, request: Request, logprobs: list[Logprobs]) -> None:
        if any(map(_has_nan, logprobs)):
            request.fail(RequestError(self._nan_message))
        request.prompt_logprobs += logprobs

    def _accept(self, entry: ScheduledRequest, token_ids: list[int], logprobs: list[Logprobs | None]) -> None:
        """Keep tokens for as long as the draft foretold them: each was drawn just as it would have been without it."""
        request = entry.request
        draft = entry.draft
        self.num_draft_tokens += len(draft)
        for token_id, token_logprobs, guess in zip(token_ids, logprobs, [*draft, None], strict=True):
            if token_id == INVALID_TOKEN or (token_logprobs is not None and _has_nan(token_logprobs)):
                request.fail(RequestError(self._nan_message))
            elif not request.done and request.num_tokens >= request.max_length:  # only the prompt's scores were wanted
                request.finish("length")
            if request.done:
                break
            if token_logprobs is not None:
                request.logprobs.append(token_logprobs)
            request.append(token_id)
            if token_id != guess:
                break
            self.num_accepted_tokens += 1
            if entry.slots.states is None:  # a recurrent state has not taken the guess in
                request.num_computed_tokens += 1

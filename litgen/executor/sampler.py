"""From a step's logits to each request's next tokens and log-probabilities."""

import hashlib
import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from litgen import ops
from litgen.engine.request import Logprobs, Request
from litgen.engine.scheduled import RowScores, Step
from litgen.engine.scheduler import Chunk
from litgen.errors import RequestError
from litgen.ops.reference import SamplingMetadata
from litgen.ops.streams import DEVICE_MODULES
from litgen.ops.transfer import upload
from litgen.planner.memory_estimate import LOGPROB_ROWS_ON_CPU

_GREEDY = SamplingMetadata(0.0, 0, 1.0, 0.0, 0.0)


def _draw(request: Request, position: int) -> SamplingMetadata:
    """The randomness is a function of the request and the position, so no neighbour, draft or retry can change it."""
    params = request.params
    if params.temperature == 0 or params.top_k == 1 or params.top_p == 0:
        return _GREEDY
    digest = hashlib.blake2b(f"{request.randomness}/{position}".encode(), digest_size=3).digest()
    uniform = int.from_bytes(digest, "big") / 2**24  # exact in float32
    return SamplingMetadata(
        params.temperature or 1.0, params.top_k or 0, params.top_p or 1.0, params.min_p or 0.0, uniform
    )


def _process_logits(logits: Tensor, drawn: list[tuple[Chunk, int]]) -> Tensor:
    """Apply each row's penalties, bans and grammar, to a copy in float32 if any row has some."""
    processed = [
        (row, processor)
        for row, (chunk, position) in enumerate(drawn)
        if (processor := chunk.request.logits_processor) is not None and processor.is_active(position)
    ]
    guided = [(row, guide) for row, (chunk, _) in enumerate(drawn) if (guide := chunk.request.guide) is not None]
    if not processed and not guided:
        return logits
    logits = logits.to(torch.float32, copy=True)
    for row, processor in processed:
        chunk, position = drawn[row]
        draft_start = chunk.start + len(chunk.tokens) - len(chunk.draft)
        processor.apply(logits[row], position, chunk.request.tokens, chunk.draft[: position - draft_start])
    for row, guide in guided:
        barred = ~guide.allowed[: logits.shape[1]]
        logits[row].masked_fill_(upload(barred, logits.device), -torch.inf)
    return logits


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=tensor.device.type in DEVICE_MODULES)


def _score(step: Step, logits: Tensor, sampled: Tensor) -> list[RowScores]:
    """Compute the log-probabilities that requests want, a few rows at a time, so that no copy of the logits is held."""
    wanted: dict[int, list[tuple[int, int]]] = {}  # by the number of likeliest tokens: rows, with indices into `actual`
    prompt_tokens: list[int] = []
    row = num_sampled = 0
    for chunk in step.chunks:
        params = chunk.request.params
        num_given = chunk.scored - chunk.draws
        first = chunk.start + len(chunk.tokens) - chunk.scored + 1
        for offset, token in enumerate(chunk.request.tokens[first : first + num_given]):
            wanted.setdefault(params.prompt_logprobs or 0, []).append((row + offset, len(sampled) + len(prompt_tokens)))
            prompt_tokens.append(token)
        if params.logprobs is not None:
            for offset in range(chunk.draws):
                wanted.setdefault(params.logprobs, []).append((row + num_given + offset, num_sampled + offset))
        row += chunk.scored
        num_sampled += chunk.draws
    if not wanted:
        return []

    actual = torch.cat([sampled.long().clamp(min=0), upload(np.array(prompt_tokens, np.int64), logits.device)])
    rows_at_once = LOGPROB_ROWS_ON_CPU if logits.is_cpu else len(logits)
    scores = []
    for top, pairs in wanted.items():
        for start in range(0, len(pairs), rows_at_once):
            some = np.array(pairs[start : start + rows_at_once], np.int64).T.copy()
            rows, sources = upload(some, logits.device)
            logprobs = logits[rows].float().log_softmax(-1)
            ids = torch.cat([logprobs.topk(min(top, logprobs.shape[1])).indices, actual[sources, None]], 1)
            scores.append(RowScores(some[0].tolist(), _to_host(ids), _to_host(logprobs.gather(1, ids))))
    return scores


def _by_row(scores: list[RowScores]) -> dict[int, Logprobs]:
    return {
        row: dict(zip(ids, values, strict=True))
        for some in scores
        for row, ids, values in zip(some.rows, some.token_ids.tolist(), some.logprobs.tolist(), strict=True)
    }


def _has_nan(logprobs: Logprobs) -> bool:
    """One logit that is NaN or infinite makes all of its row's log-probabilities NaN."""
    return any(map(math.isnan, logprobs.values()))


def _not_numbers(precision: str) -> RequestError:
    cure = "Use precision bf16-true or 32-true." if "float16" in precision.split() else "Check the weights."
    return RequestError(f"The model's logits are not finite numbers, with weights in {precision}. {cure}")


class Sampler:
    def __init__(self, vocabulary: int, precision: str) -> None:
        """Heads may have more rows than the tokenizer has tokens. Only the first `vocabulary` are ever picked."""
        self._vocabulary, self._precision = vocabulary, precision

    def pick(self, step: Step, logits: Tensor) -> Tensor:
        """Draw tokens from a row of logits for each scored token, on their device and without waiting for it."""
        all_logits = logits
        rows: list[int] = []
        drawn: list[tuple[Chunk, int]] = []  # each with the position of the token to draw
        row = 0
        for chunk in step.chunks:
            row, end = row + chunk.scored, chunk.start + len(chunk.tokens) + 1
            rows += range(row - chunk.draws, row)
            drawn += [(chunk, position) for position in range(end - chunk.draws, end)]
        if len(rows) < len(logits):
            logits = logits[upload(np.array(rows, np.int64), logits.device)]
        if self._vocabulary < logits.shape[1]:
            logits = logits[:, : self._vocabulary]
        logits = _process_logits(logits, drawn)
        tokens = ops.sample(logits, [_draw(chunk.request, position) for chunk, position in drawn])
        step.picked = _to_host(tokens)
        step.scores = _score(step, all_logits, tokens)
        return tokens

    def apply(self, step: Step) -> None:
        """Hand each request its results, once the step has finished."""
        picked, row = iter(step.picked.tolist() if len(step.layout.logits_indices) else ()), 0
        scores = _by_row(step.scores)
        for chunk in step.chunks:
            tokens, given = list(islice(picked, chunk.draws)), chunk.scored - chunk.draws
            if given and not chunk.is_stale:  # rows whose next token is the prompt's
                self._score_prompt(chunk.request, [scores[index] for index in range(row, row + given)])
            if tokens and not chunk.is_stale:
                self._accept(chunk, tokens, scores, row + given)
            row += chunk.scored

    def _score_prompt(self, request: Request, scores: list[Logprobs]) -> None:
        if any(map(_has_nan, scores)):
            request.fail(_not_numbers(self._precision))
        request.prompt_logprobs += scores

    def _accept(self, chunk: Chunk, tokens: list[int], scores: dict[int, Logprobs], row: int) -> None:
        """Keep tokens for as long as the draft foretold them: each was drawn just as it would have been without it."""
        request = chunk.request
        if len(request.tokens) >= request.max_length:  # only the prompt's scores were wanted
            request.finish("length")
        for ahead, (token, guess) in enumerate(zip(tokens, [*chunk.draft, None], strict=True)):
            if token < 0 or _has_nan(scores.get(row + ahead, {})):
                request.fail(_not_numbers(self._precision))
            if request.done:
                break
            if request.params.logprobs is not None:
                request.logprobs.append(scores[row + ahead])
            request.append(token)
            if token != guess:
                break
            request.scheduled += chunk.states is None  # a recurrent state has not taken the guess in

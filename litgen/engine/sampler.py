"""From a step's logits to each request's next tokens and log-probabilities."""

import hashlib
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from litgen import ops
from litgen.engine.request import Logprobs, Request
from litgen.engine.scheduler import Chunk
from litgen.engine.step import Step
from litgen.errors import RequestError
from litgen.ops.reference import Draw
from litgen.ops.streams import RUNTIMES
from litgen.ops.transfer import upload

_GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)


def _draw(request: Request, position: int) -> Draw:
    """The randomness is a function of the request and the position, so no neighbour, draft or retry can change it."""
    params = request.params
    if params.temperature == 0 or params.top_k == 1 or params.top_p == 0:
        return _GREEDY
    digest = hashlib.blake2b(f"{request.randomness}/{position}".encode(), digest_size=3).digest()
    uniform = int.from_bytes(digest, "big") / 2**24  # exact in float32
    return Draw(params.temperature or 1.0, params.top_k or 0, params.top_p or 1.0, params.min_p or 0.0, uniform)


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


def _logprobs(logits: Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    """For each row, the likeliest tokens in order, then the actual one if it is not among them."""
    scores = logits.float().log_softmax(-1)
    actual = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat([scores.topk(min(top, scores.shape[1])).indices, actual], 1)
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), scores.gather(1, ids).tolist(), strict=True)]


def _not_numbers(precision: str) -> RequestError:
    cure = "Use precision bf16-true or 32-true." if "float16" in precision.split() else "Check the weights."
    return RequestError(f"The model's logits are not finite numbers, with weights in {precision}. {cure}")


class Sampler:
    def __init__(self, vocabulary: int, precision: str) -> None:
        """Heads may have more rows than the tokenizer has tokens. Only the first `vocabulary` are ever picked."""
        self._vocabulary, self._precision = vocabulary, precision

    def pick(self, step: Step, logits: Tensor) -> Tensor:
        """Draw tokens from a row of logits for each scored token, on their device and without waiting for it."""
        if any(c.request.params.logprobs is not None or c.scored > c.draws for c in step.chunks):
            step.logits = logits.clone()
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
        step.picked = tokens.to("cpu", non_blocking=tokens.device.type in RUNTIMES)
        return tokens

    def apply(self, step: Step) -> None:
        """Hand each request its results, once the step has finished."""
        picked, row = iter(step.picked.tolist() if len(step.layout.kept) else ()), 0
        for chunk in step.chunks:
            tokens, given = list(islice(picked, chunk.draws)), chunk.scored - chunk.draws
            if given and not chunk.is_stale:  # rows whose next token is the prompt's
                self._score_prompt(chunk.request, step.logits[row : row + given])
            if tokens and not chunk.is_stale:
                self._accept(chunk, tokens, step, row + given)
            row += chunk.scored

    def _score_prompt(self, request: Request, logits: Tensor) -> None:
        if not logits.amax().isfinite():
            request.fail(_not_numbers(self._precision))
        following = request.tokens[len(request.prompt_logprobs) :][: len(logits)]
        request.prompt_logprobs += _logprobs(logits, following, request.params.prompt_logprobs or 0)

    def _accept(self, chunk: Chunk, tokens: list[int], step: Step, row: int) -> None:
        """Keep tokens for as long as the draft foretold them: each was drawn just as it would have been without it."""
        request = chunk.request
        if len(request.tokens) >= request.max_length:  # only the prompt's scores were wanted
            request.finish("length")
        for ahead, (token, guess) in enumerate(zip(tokens, [*chunk.draft, None], strict=True)):
            if token < 0:
                request.fail(_not_numbers(self._precision))
            if request.done:
                break
            if request.params.logprobs is not None:
                request.logprobs += _logprobs(step.logits[row + ahead][None], [token], request.params.logprobs)
            request.append(token)
            if token != guess:
                break
            request.scheduled += chunk.states is None  # a recurrent state has not taken the guess in

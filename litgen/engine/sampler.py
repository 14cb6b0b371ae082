"""From a step's logits to each request's next tokens and log-probabilities."""

import hashlib
from collections import Counter

import torch
from torch import Tensor

from litgen import ops
from litgen.engine.request import Logprobs, Request
from litgen.engine.scheduler import Chunk
from litgen.errors import RequestError
from litgen.ops.reference import Draw

_GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)


def _draw(request: Request, position: int) -> Draw:
    """The randomness is a function of the request and the position, so no neighbour, draft or retry can change it."""
    params = request.params
    if params.temperature == 0 or params.top_k == 1 or params.top_p == 0:
        return _GREEDY
    digest = hashlib.blake2b(f"{request.randomness}/{position}".encode(), digest_size=3).digest()
    uniform = int.from_bytes(digest, "big") / 2**24  # exact in float32
    return Draw(params.temperature or 1.0, params.top_k or 0, params.top_p or 1.0, params.min_p or 0.0, uniform)


def _is_penalised(request: Request) -> bool:
    params = request.params
    return bool(params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty)


def _penalise(row: Tensor, request: Request, draft: list[int]) -> None:
    params, history = request.params, request.tokens + draft
    if params.repetition_penalty not in (None, 1):
        ids = torch.tensor([token for token in set(history) if token < len(row)], dtype=torch.int64, device=row.device)
        seen = row[ids]
        row[ids] = torch.where(seen < 0, seen * params.repetition_penalty, seen / params.repetition_penalty)
    if (params.presence_penalty or params.frequency_penalty) and (counts := Counter(history[request.prompt_length :])):
        ids, times = torch.tensor([list(counts), list(counts.values())], device=row.device)
        row[ids] -= (params.presence_penalty or 0.0) + (params.frequency_penalty or 0.0) * times.float()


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

    def apply(self, chunks: list[Chunk], logits: Tensor) -> None:
        """Hand each request its results. `logits` has a row for each scored token, in order."""
        drawing, row = [], 0
        for chunk in chunks:
            request, end = chunk.request, chunk.start + len(chunk.tokens)
            if chunk.scored and not chunk.is_stale:
                first = end - chunk.scored
                given = min(end, len(request.tokens) - 1) - first  # rows whose next token is the prompt's
                if given > 0:
                    self._score_prompt(request, logits[row : row + given], first)
                if given < chunk.scored and not request.done:
                    drawing.append((chunk, row + given))
            row += chunk.scored
        if drawing:
            tokens = iter(self._pick(drawing, logits))
            for chunk, row in drawing:
                self._accept(chunk, [next(tokens) for _ in range(chunk.drafted + 1)], logits, row)

    def _score_prompt(self, request: Request, logits: Tensor, first: int) -> None:
        if not logits.amax().isfinite():
            request.fail(_not_numbers(self._precision))
        following = request.tokens[first + 1 : first + 1 + len(logits)]
        request.prompt_logprobs += _logprobs(logits, following, request.params.prompt_logprobs or 0)

    def _pick(self, drawing: list[tuple[Chunk, int]], logits: Tensor) -> list[int]:
        rows = [(chunk, row + ahead, ahead) for chunk, row in drawing for ahead in range(chunk.drafted + 1)]
        if len(rows) < len(logits):
            logits = logits[torch.tensor([row for _, row, _ in rows], device=logits.device)]
        if self._vocabulary < logits.shape[1]:
            logits = logits[:, : self._vocabulary]
        if any(_is_penalised(chunk.request) for chunk, _ in drawing):
            logits = logits.to(torch.float32, copy=True)  # log-probabilities are of the raw logits
            for index, (chunk, _, ahead) in enumerate(rows):
                if _is_penalised(chunk.request):
                    _penalise(logits[index], chunk.request, chunk.tokens[1 : 1 + ahead])
        return ops.sample(logits, [_draw(chunk.request, len(chunk.request.tokens) + ahead) for chunk, _, ahead in rows])

    def _accept(self, chunk: Chunk, tokens: list[int], logits: Tensor, row: int) -> None:
        """Keep tokens for as long as the draft foretold them: each was drawn just as it would have been without it."""
        request = chunk.request
        if len(request.tokens) >= request.max_length:  # only the prompt's scores were wanted
            request.finish("length")
        for ahead, token in enumerate(tokens):
            if token < 0:
                request.fail(_not_numbers(self._precision))
            if request.done:
                break
            if request.params.logprobs is not None:
                request.logprobs += _logprobs(logits[row + ahead][None], [token], request.params.logprobs)
            request.scheduled = len(request.tokens)
            request.append(token)
            if ahead < chunk.drafted and token != chunk.tokens[1 + ahead]:
                break

"""A request as its caller sees it: while it runs, and when it is done."""

from collections.abc import Iterator
from dataclasses import dataclass

from litgen.engine.engine import Engine
from litgen.engine.request import Logprobs, Request


@dataclass
class Completion:
    text: str  # without special tokens, the end token or a stop string
    token_ids: list[int]  # all that were generated, those included
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[Logprobs] | None = None  # for each of `token_ids`: the likeliest tokens, and the actual one
    prompt_logprobs: list[Logprobs | None] | None = None  # the same for the prompt; its first token has `None`


class Generation:
    """One submitted sample. Waiting for it runs the engine, which advances every other request too."""

    def __init__(self, engine: Engine, request: Request) -> None:
        assert request.detokenizer is not None
        self._engine = engine
        self._request = request
        self.pieces = request.detokenizer.pieces
        self.offsets = request.detokenizer.offsets  # of each new token but an end token, before a stop cuts the text

    @property
    def done(self) -> bool:
        return self._request.done

    @property
    def token_count(self) -> int:
        return len(self._request.tokens) - self._request.prompt_length

    @property
    def prompt_length(self) -> int:
        return self._request.prompt_length

    def scored(self, start: int) -> list[tuple[int, Logprobs | None]]:
        """The new tokens from this one on, each with its log-probabilities; none if those were not asked for."""
        request = self._request
        return list(zip(request.tokens[request.prompt_length + start :], request.logprobs[start:], strict=False))

    def scored_prompt(self) -> list[tuple[int, Logprobs | None]]:
        request = self._request
        return (
            []
            if request.params.prompt_logprobs is None
            else list(zip(request.tokens, request.prompt_logprobs, strict=False))
        )

    def wait_for_tokens(self, count: int) -> None:
        self._engine.run_until(lambda: self.done or self.token_count >= count)

    def __iter__(self) -> Iterator[str]:
        """The text, in pieces as they become final."""
        read = 0
        while True:
            self._engine.run_until(lambda: self.done or len(self.pieces) > read)  # noqa: B023
            done, pieces = self.done, self.pieces[read:]
            read += len(pieces)
            yield from pieces
            if done:
                break
        self.result()

    def result(self) -> Completion:
        request = self._request
        if not request.done:
            self._engine.run_until(lambda: request.done)
        if request.error is not None:
            raise request.error
        assert request.finish_reason is not None
        return Completion(
            text="".join(self.pieces),
            token_ids=request.tokens[request.prompt_length :],
            prompt_token_ids=request.tokens[: request.prompt_length],
            finish_reason=request.finish_reason,
            logprobs=None if request.params.logprobs is None else request.logprobs,
            prompt_logprobs=None if request.params.prompt_logprobs is None else request.prompt_logprobs,
        )

    def cancel(self) -> None:
        if not self.done:
            self._engine.cancel([self._request])

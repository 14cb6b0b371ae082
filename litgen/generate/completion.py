"""A request as its caller sees it: while it runs, and when it is done."""

from collections.abc import Iterator
from dataclasses import dataclass

from litgen.engine.engine import Engine
from litgen.engine.request import Request
from litgen.executor.io import Logprobs


@dataclass
class Completion:
    """One finished sample.

    Example:
        >>> (completion,) = llm.generate("Llamas eat", SamplingParams(max_new_tokens=4, logprobs=0))
        >>> total = sum(scores[token] for token, scores in zip(completion.token_ids, completion.logprobs))

    Attributes:
        text: What was generated, without special tokens, the end token or a stop string.
        token_ids: All the tokens that were generated, those included.
        prompt_token_ids: The prompt as the model read it.
        finish_reason: "stop" at an end token, a stop string or the end of a schema; else "length".
        logprobs: If asked for, one dict for each of `token_ids`, from token id to log-probability. It has the
            likeliest tokens in order, then the actual one.
        prompt_logprobs: The same for the prompt. Its first token has `None`.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None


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
        return len(self._request.token_ids) - self._request.num_prompt_tokens

    @property
    def prompt_length(self) -> int:
        return self._request.num_prompt_tokens

    def scored(self, start: int) -> list[tuple[int, Logprobs | None]]:
        """Return the new tokens from `start` on with their log-probabilities, or none if those were not asked for."""
        request = self._request
        return list(zip(request.token_ids[request.num_prompt_tokens + start :], request.logprobs[start:], strict=False))

    def scored_prompt(self) -> list[tuple[int, Logprobs | None]]:
        """Return the prompt's tokens with their log-probabilities so far, or none if those were not asked for."""
        request = self._request
        if request.params.prompt_logprobs is None:
            return []
        return list(zip(request.token_ids, request.prompt_logprobs, strict=False))

    def wait_for_tokens(self, count: int) -> None:
        self._engine.run_until(lambda: self.done or self.token_count >= count)

    def __iter__(self) -> Iterator[str]:
        """Yield the text in pieces, as they become final."""
        read = 0
        while True:
            self._engine.run_until(lambda: self.done or len(self.pieces) > read)  # noqa: B023
            done = self.done  # read first, since another thread's step may add the last pieces
            pieces = self.pieces[read:]
            read += len(pieces)
            yield from pieces
            if done:
                break
        self.result()

    def result(self) -> Completion:
        """Wait for the sample to finish, and return it or raise its error."""
        request = self._request
        if not request.done:
            self._engine.run_until(lambda: request.done)
        if request.error is not None:
            raise request.error
        assert request.finish_reason is not None
        return Completion(
            text="".join(self.pieces),
            token_ids=request.token_ids[request.num_prompt_tokens :],
            prompt_token_ids=request.token_ids[: request.num_prompt_tokens],
            finish_reason=request.finish_reason,
            logprobs=None if request.params.logprobs is None else request.logprobs,
            prompt_logprobs=None if request.params.prompt_logprobs is None else request.prompt_logprobs,
        )

    def cancel(self) -> None:
        if not self.done:
            self._engine.cancel([self._request])

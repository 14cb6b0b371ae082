"""One generation as a choice in OpenAI's answers. A whole answer is a single update, taken when it is done."""

from bisect import bisect_right
from typing import Any

from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.serve.fields import Job
from litgen.serve.tools import Splitter
from litgen.text.offsets import prompt_offsets

_LOWEST = -9999.0  # JSON has no infinity


class Choice:
    def __init__(self, index: int, generation: Generation, job: Job, llm: LLM) -> None:
        self.generation, self._index, self._job, self._llm = generation, index, job, llm
        self._splitter = Splitter(job.tools, job.starts_thinking)
        self._pieces = self._tokens = self._characters = 0  # of the completion, sent so far
        self._echo_length = 0
        self._is_first, self.is_finished = True, False

    def update(self) -> dict[str, Any] | None:
        """What is new since the last, if anything is."""
        generation, job = self.generation, self._job
        done = generation.done
        if self.is_finished or not (done or generation.token_count):
            return None
        reason = generation.result().finish_reason if done else None
        pieces = generation.pieces[self._pieces :]
        text = "".join(pieces)
        self._pieces += len(pieces)
        self._characters += len(text)
        scored, offsets = self._new_tokens(done)
        is_first = self._is_first
        self._is_first = False
        self.is_finished = done
        if job.echo and is_first:
            echo, echo_offsets = self._echo()
            self._echo_length = len(echo)
            text = echo + text
            scored = generation.scored_prompt() + scored
        else:
            echo_offsets = []
        offsets = echo_offsets + [self._echo_length + offset for offset in offsets]
        fields = self._splitter.feed(text, last=done) if job.is_chat else {"text": text}
        if not (any(fields.values()) or scored or done or is_first):
            return None
        if job.is_chat:
            may_be_calls = "tool_calls" in fields or (job.tools and not done)
            opening = {"role": "assistant", "content": None if may_be_calls else ""} if is_first else {}
            fields = {"delta" if job.stream else "message": opening | fields}
        logprobs = None
        if job.params.logprobs is not None:
            logprobs = self._by_token(scored) if job.is_chat else self._by_column(scored, offsets)
        reason = "tool_calls" if reason == "stop" and self._splitter.calls else reason
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _new_tokens(self, done: bool) -> tuple[list[tuple[int, Any]], list[int]]:
        """Take the scored tokens that are due, with their offsets in the completion's text."""
        scored = self.generation.scored(self._tokens)
        offsets = self.generation.offsets[self._tokens : self._tokens + len(scored)]
        if done:  # the text leaves out a stop string and an end token, so their tokens point at its end
            offsets = [min(offset, self._characters) for offset in offsets]
            offsets += [self._characters] * (len(scored) - len(offsets))
        else:  # a token waits while the text before it is held back, since a stop string may yet cut that
            num_due = bisect_right(offsets, self._characters)
            del scored[num_due:], offsets[num_due:]
        self._tokens += len(scored)
        return scored, offsets

    def _echo(self) -> tuple[str, list[int]]:
        """Return the prompt's text, and its tokens' offsets if they are to be reported."""
        job = self._job
        tokenizer = self._llm.tokenizer
        prompt = job.prompts[self._index // job.params.num_samples]
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
        if job.params.logprobs is None:
            return text, []
        return text, prompt_offsets(tokenizer, prompt)

    def _spelling(self, token: int) -> tuple[str, bytes]:
        """Part of a character is spelt as OpenAI spells it."""
        if "\ufffd" not in (text := self._llm.tokenizer.token_text(token)):
            return text, text.encode()
        data = self._llm.grammars.token_bytes(token)
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data

    def _by_token(self, scored: list[tuple[int, Any]]) -> dict[str, Any]:
        def entry(token: int, score: float) -> dict[str, Any]:
            text, data = self._spelling(token)
            return {"token": text, "logprob": max(score, _LOWEST), "bytes": list(data)}

        top = self._job.params.logprobs
        return {
            "content": [
                entry(token, scores[token]) | {"top_logprobs": [entry(*item) for item in list(scores.items())[:top]]}
                for token, scores in scored
            ]
        }

    def _by_column(self, scored: list[tuple[int, Any]], offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": [self._spelling(token)[0] for token, _ in scored],
            "text_offset": offsets,
            "token_logprobs": [scores and max(scores[token], _LOWEST) for token, scores in scored],
            # Where two tokens are spelt alike, the likelier one stands.
            "top_logprobs": [s and {self._spelling(t)[0]: max(s[t], _LOWEST) for t in reversed(s)} for _, s in scored],
        }

"""One generation as a choice in OpenAI's answers. A whole answer is a single update, taken when it is done."""

import codecs
from typing import Any

from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.serve.fields import Job
from litgen.serve.tools import Splitter

_LOWEST = -9999.0  # JSON has no infinity


class Choice:
    def __init__(self, index: int, generation: Generation, job: Job, llm: LLM) -> None:
        self.generation, self._index, self._job, self._llm = generation, index, job, llm
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = Splitter(job.tools, job.starts_thinking)
        self._pieces = self._tokens = self._offset = 0  # sent so far
        self._is_first, self.is_finished = True, False

    def update(self) -> dict[str, Any] | None:
        """What is new since the last, if anything is."""
        generation, job = self.generation, self._job
        done = generation.done
        if self.is_finished or not (done or generation.token_count):
            return None
        reason = generation.result().finish_reason if done else None
        pieces, scored = generation.pieces[self._pieces :], generation.scored(self._tokens)
        self._pieces, self._tokens = self._pieces + len(pieces), self._tokens + len(scored)
        text, is_first, self._is_first, self.is_finished = "".join(pieces), self._is_first, False, done
        if job.echo and is_first:
            prompt = job.prompts[self._index // job.params.num_samples]
            text = (
                prompt if isinstance(prompt, str) else self._llm.tokenizer.decode(prompt, skip_special_tokens=False)
            ) + text
            scored = generation.scored_prompt() + scored
        fields = self._splitter.feed(text, last=done) if job.is_chat else {"text": text}
        if not (any(fields.values()) or scored or done or is_first):
            return None
        if job.is_chat:
            may_be_calls = "tool_calls" in fields or (job.tools and not done)
            opening = {"role": "assistant", "content": None if may_be_calls else ""} if is_first else {}
            fields = {"delta" if job.stream else "message": opening | fields}
        logprobs = None if job.params.logprobs is None else (self._by_token if job.is_chat else self._by_column)(scored)
        reason = "tool_calls" if reason == "stop" and self._splitter.calls else reason
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}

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

    def _by_column(self, scored: list[tuple[int, Any]]) -> dict[str, Any]:
        spellings, offsets = [self._spelling(token) for token, _ in scored], []
        for _, data in spellings:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(data))
        return {
            "tokens": [text for text, _ in spellings],
            "text_offset": offsets,
            "token_logprobs": [scores and max(scores[token], _LOWEST) for token, scores in scored],
            # Where two tokens are spelt alike, the likelier one stands.
            "top_logprobs": [s and {self._spelling(t)[0]: max(s[t], _LOWEST) for t in reversed(s)} for _, s in scored],
        }

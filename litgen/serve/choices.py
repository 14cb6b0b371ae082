"""Turn one generation into entries of a response's `choices`."""

from bisect import bisect_right

from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.serve.logprobs import ScoredToken, chat_logprobs, completion_logprobs
from litgen.serve.output_parser import ToolAndReasoningParser
from litgen.serve.parsing import ParsedRequest
from litgen.text.offsets import prompt_offsets
from litgen.validation import JsonObject


class ChoiceBuilder:
    """Reports what is new in a generation. A response that is not streamed is a single update, taken at the end."""

    def __init__(self, generation: Generation, *, index: int, request: ParsedRequest, llm: LLM) -> None:
        self.is_finished = False
        self._generation = generation
        self._index = index
        self._request = request
        self._llm = llm
        self._parser = ToolAndReasoningParser(request.tools, starts_thinking=request.starts_thinking)
        self._is_first = True
        self._echo_length = 0
        # How much of the completion has been taken so far.
        self._num_pieces = 0
        self._num_characters = 0
        self._num_tokens = 0

    def update(self) -> JsonObject | None:
        """Return what is new since the last call, if anything is."""
        done = self._generation.done  # read once, since the engine's thread goes on meanwhile
        if self.is_finished or not (done or self._generation.token_count):
            return None
        finish_reason = self._generation.result().finish_reason if done else None

        if self._request.is_chat:
            fields = self._chat_fields(done)
        else:
            fields = self._completion_fields(done)
        self._is_first = False
        self.is_finished = done
        if fields is None:
            return None

        if finish_reason == "stop" and self._parser.num_calls:
            finish_reason = "tool_calls"
        return {"index": self._index, **fields, "finish_reason": finish_reason}

    def _chat_fields(self, done: bool) -> JsonObject | None:
        request = self._request
        message = self._parser.feed(self._take_text(), is_last=done).to_json()
        scored, _ = self._take_tokens(done)
        if not (message or scored or done or self._is_first):
            return None

        if self._is_first:
            may_be_only_calls = "tool_calls" in message or (request.tools and not done)
            message = {"role": "assistant", "content": None if may_be_only_calls else ""} | message
        logprobs = None
        if request.params.logprobs is not None:
            logprobs = chat_logprobs(self._llm, scored, request.params.logprobs)
        key = "delta" if request.stream else "message"
        return {key: message, "logprobs": logprobs}

    def _completion_fields(self, done: bool) -> JsonObject | None:
        text = self._take_text()
        scored, offsets = self._take_tokens(done)
        if not (text or scored or done or self._is_first):
            return None

        echo_offsets: list[int] = []
        if self._request.echo and self._is_first:
            echo, echo_offsets = self._echo()
            self._echo_length = len(echo)
            text = echo + text
            scored = self._generation.scored_prompt() + scored
        logprobs = None
        if self._request.params.logprobs is not None:
            offsets = echo_offsets + [self._echo_length + offset for offset in offsets]
            logprobs = completion_logprobs(self._llm, scored, offsets)
        return {"text": text, "logprobs": logprobs}

    def _take_text(self) -> str:
        pieces = self._generation.pieces[self._num_pieces :]
        text = "".join(pieces)
        self._num_pieces += len(pieces)
        self._num_characters += len(text)
        return text

    def _take_tokens(self, done: bool) -> tuple[list[ScoredToken], list[int]]:
        """Take the scored tokens that go with the text taken so far, and their offsets in the completion's text."""
        scored = self._generation.scored(self._num_tokens)
        offsets = self._generation.offsets[self._num_tokens : self._num_tokens + len(scored)]
        if done:  # the text leaves out a stop string and an end token, so their tokens point at its end
            offsets = [min(offset, self._num_characters) for offset in offsets]
            offsets += [self._num_characters] * (len(scored) - len(offsets))
        else:  # a token waits while the text before it is held back, since a stop string may yet cut that
            num_due = bisect_right(offsets, self._num_characters)
            scored = scored[:num_due]
            offsets = offsets[:num_due]
        self._num_tokens += len(scored)
        return scored, offsets

    def _echo(self) -> tuple[str, list[int]]:
        """Return the prompt's text, and its tokens' offsets if they are to be reported."""
        params = self._request.params
        tokenizer = self._llm.tokenizer
        prompt = self._request.prompts[self._index // params.num_samples]
        if isinstance(prompt, str):
            text = prompt
        else:
            text = tokenizer.decode(prompt, skip_special_tokens=False)
        if params.logprobs is None:
            return text, []
        return text, prompt_offsets(tokenizer, prompt)

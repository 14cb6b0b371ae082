"""One sequence on its way through the engine."""

from dataclasses import dataclass, field

from litgen.engine.logits_processor import LogitsProcessor
from litgen.engine.page_pool import page_key
from litgen.engine.proposer import Drafter
from litgen.errors import SchemaError
from litgen.ops.batch import PAGE_SIZE
from litgen.options import SamplingParams
from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.grammar import GrammarMatcher

Logprobs = dict[int, float]


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output so far
    max_length: int  # of both together
    params: SamplingParams = field(default_factory=SamplingParams)
    randomness: str = ""  # with a position, this decides the draw
    end_ids: frozenset[int] = frozenset()
    detokenizer: IncrementalDetokenizer | None = None
    adapter: int = 0  # its slot
    guide: GrammarMatcher | None = None
    logits_processor: LogitsProcessor | None = None
    is_bulk: bool = False  # it is one of many from a single call, and gives way to the requests of smaller calls

    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])  # nothing predicts the first token
    finish_reason: str | None = None
    error: Exception | None = None
    done: bool = False  # set last, because other threads read the rest once they see it

    # The scheduler's own.
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    horizon: int = 0  # at this length it ends, or must be computed anew
    angle_offset: int = 0  # from a position to its row of the rotary tables
    published: int = 0  # pages offered for reuse
    scheduled: int = 0  # tokens that are in the cache, or in a step on its way there
    preemptions: int = 0
    last_step: int = 0
    drafter: Drafter = field(default_factory=Drafter)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """Tokens that no step has taken yet. With none it awaits its next token, and at -1 a step already has that."""
        return len(self.tokens) - self.scheduled

    @property
    def full_pages(self) -> int:
        """Those whose tokens are all known and scheduled."""
        return min(self.scheduled, len(self.tokens)) // PAGE_SIZE

    @property
    def is_past_horizon(self) -> bool:
        return self.horizon <= len(self.tokens) < self.max_length

    def page_key(self, index: int) -> bytes:
        keys = self.page_keys
        while len(keys) <= index:
            tokens = self.tokens[len(keys) * PAGE_SIZE : (len(keys) + 1) * PAGE_SIZE]
            keys.append(page_key(keys[-1] if keys else f"{self.angle_offset}/{self.adapter}/".encode(), tokens))
        return keys[index]

    @property
    def first_scored(self) -> int:
        """The first position whose logits are still needed."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    @property
    def needs_history(self) -> bool:
        """Whether each draw needs all the tokens before it on the host."""
        return self.guide is not None or (self.logits_processor is not None and self.logits_processor.needs_history)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.end_ids or (self.detokenizer is not None and self.detokenizer.push(token)):
            self.finish("stop", flush=token in self.end_ids)
            return
        try:
            is_complete = self.guide is not None and self.guide.advance(token)
        except SchemaError as error:
            self.fail(error)
            return
        if is_complete or len(self.tokens) >= self.max_length:
            self.finish("stop" if is_complete else "length")

    def finish(self, reason: str, *, flush: bool = True) -> None:
        stopped = flush and self.detokenizer is not None and self.detokenizer.finish()
        self.finish_reason = "stop" if stopped else reason
        self.done = True

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
            self.done = True

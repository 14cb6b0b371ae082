"""One sequence on its way through the engine."""

from dataclasses import dataclass, field

from litgen.engine.logits_processor import LogitsProcessor
from litgen.engine.page_pool import hash_page
from litgen.errors import SchemaError
from litgen.executor.io import Logprobs
from litgen.ops.batch import PAGE_SIZE
from litgen.options import SamplingParams
from litgen.text.detokenizer import IncrementalDetokenizer
from litgen.text.grammar import GrammarMatcher


@dataclass(eq=False)
class Request:
    token_ids: list[int]  # the prompt, then the output so far
    max_length: int  # of both together
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: str = ""  # with a position, this decides the draw
    end_ids: frozenset[int] = frozenset()
    detokenizer: IncrementalDetokenizer | None = None
    lora_id: int = 0  # 0 is the base model
    grammar_matcher: GrammarMatcher | None = None
    logits_processor: LogitsProcessor | None = None
    is_bulk: bool = False  # it is one of many from a single call, and gives way to the requests of smaller calls

    # Results.
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])  # nothing predicts the first token
    finish_reason: str | None = None
    error: Exception | None = None
    done: bool = False  # set last, because other threads read the rest once they see it

    # The scheduler's own.
    num_computed_tokens: int = 0  # in the cache, or in a step on its way there
    num_cached_tokens: int = 0  # of the prompt, found in the prefix cache when it was first admitted
    num_preemptions: int = 0
    last_step: int = 0
    rope_offset: int = 0  # from a position to its row of the rotary tables
    recompute_at: int = 0  # at this length it ends, or LongRoPE changes the angles of all its tokens
    page_hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_uncomputed_tokens(self) -> int:
        """Tokens that no step has taken. At 0 it awaits its next token, and at -1 a step has a placeholder for it."""
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_full_pages(self) -> int:
        """Pages whose tokens are all known and computed."""
        return min(self.num_computed_tokens, len(self.token_ids)) // PAGE_SIZE

    @property
    def needs_recompute(self) -> bool:
        return self.recompute_at <= len(self.token_ids) < self.max_length

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt_tokens:
            return len(self.prompt_logprobs) - 1
        return len(self.token_ids) - 1

    @property
    def needs_history(self) -> bool:
        """Whether each draw needs all the tokens before it on the host."""
        if self.grammar_matcher is not None:
            return True
        return self.logits_processor is not None and self.logits_processor.needs_history

    def page_hash(self, index: int) -> bytes:
        """Return the hash of a full page, which covers all that its keys and values depend on."""
        hashes = self.page_hashes
        while len(hashes) <= index:
            previous = hashes[-1] if hashes else f"{self.rope_offset}/{self.lora_id}/".encode()
            start = len(hashes) * PAGE_SIZE
            hashes.append(hash_page(previous, self.token_ids[start : start + PAGE_SIZE]))
        return hashes[index]

    def append(self, token_id: int) -> None:
        """Add a generated token, and finish if it ends the answer."""
        self.token_ids.append(token_id)
        if token_id in self.end_ids:
            self.finish("stop")
            return
        if self.detokenizer is not None and self.detokenizer.push(token_id):
            self.finish("stop", flush=False)
            return
        try:
            is_complete = self.grammar_matcher is not None and self.grammar_matcher.advance(token_id)
        except SchemaError as error:
            self.fail(error)
            return
        if is_complete:
            self.finish("stop")
        elif len(self.token_ids) >= self.max_length:
            self.finish("length")

    def finish(self, reason: str, *, flush: bool = True) -> None:
        """End the request. With `flush`, text that was held back is delivered, and may complete a stop string."""
        hit_stop_string = flush and self.detokenizer is not None and self.detokenizer.finish()
        self.finish_reason = "stop" if hit_stop_string else reason
        self.done = True

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
            self.done = True

"""llama.cpp through its C interface, so that its Python wrapper's sampling costs it nothing."""

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from protocol import seconds, serve

BATCH = 512
STREAM_LENGTH = 256  # where there are several


class LlamaCpp:
    def __init__(self, model: str, threads: int, flash: bool, context: int = 1024, lookup: int = 0) -> None:
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
        self.params = llama.llama_context_default_params()
        self.params.n_threads = self.params.n_threads_batch = threads
        self.params.flash_attn_type = int(flash)
        self.context_length = context
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.drafter = LlamaPromptLookupDecoding(3, lookup) if lookup else None
        self.contexts = {}  # by number of streams
        self.cached_prompt = None

    def _reset(self, num_streams: int) -> None:
        """Switch to an empty context made for this many streams."""
        if num_streams not in self.contexts:
            self.params.n_seq_max = num_streams
            self.params.n_ctx = self.context_length if num_streams == 1 else num_streams * STREAM_LENGTH
            self.contexts[num_streams] = llama.llama_init_from_model(self.model, self.params)
        self.context = self.contexts[num_streams]
        self.memory = llama.llama_get_memory(self.context)
        llama.llama_memory_clear(self.memory, False)
        self.cached_prompt = None

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """The likeliest token after each row that asks for one. A row is a token, its position and its stream."""
        tokens, batch = [], self.batch
        for first in range(0, len(rows), BATCH):
            part = rows[first : first + BATCH]
            batch.n_tokens = len(part)
            for i, (token, position, stream, wanted) in enumerate(part):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = token, position, stream, wanted
                batch.n_seq_id[i] = 1
            assert llama.llama_decode(self.context, batch) == 0
            found = (llama.llama_get_logits_ith(self.context, i) for i, row in enumerate(part) if row[3])
            tokens += [int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()) for logits in found]
        return tokens

    def _prefill(self, prompts: list[list[int]]) -> list[list[int]]:
        rows = [(t, i, s, i == len(prompt) - 1) for s, prompt in enumerate(prompts) for i, t in enumerate(prompt)]
        return [[*prompt, token] for prompt, token in zip(prompts, self._run(rows), strict=True)]

    def _extend(self, texts: list[list[int]], new_tokens: int) -> None:
        end = len(texts[0]) + new_tokens
        while len(texts[0]) < end:
            if self.drafter is None:
                tokens = self._run([(text[-1], len(text) - 1, stream, True) for stream, text in enumerate(texts)])
                for text, token in zip(texts, tokens, strict=True):
                    text.append(token)
                continue
            (text,) = texts
            draft = self.drafter(np.array(text, np.intc)).tolist()[: end - len(text) - 1]
            tokens = self._run([(t, len(text) - 1 + i, 0, True) for i, t in enumerate([text[-1], *draft])])
            right = next((i for i, guess in enumerate(draft) if guess != tokens[i]), len(draft))
            text += tokens[: right + 1]
            llama.llama_memory_seq_rm(self.memory, 0, len(text) - 1, -1)

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        if prompts == [self.cached_prompt]:  # a long prefill is slow, and no part of this figure
            (prompt,) = prompts
            last = len(prompt) - 1
            llama.llama_memory_seq_rm(self.memory, 0, last, -1)
            texts = [prompt + self._run([(prompt[last], last, 0, True)])]
        else:
            self._reset(len(prompts))
            texts = self._prefill(prompts)
        if len(prompts) == 1:
            self.cached_prompt = prompts[0]
        return len(prompts) * new_tokens / seconds(lambda: self._extend(texts, new_tokens))

    def save_logits(self, texts: list[list[int]], path: str) -> None:
        found = []
        for text in texts:
            self._reset(1)
            self._run([(token, position, 0, True) for position, token in enumerate(text)])
            found.append(
                np.ctypeslib.as_array(llama.llama_get_logits(self.context), (len(text), self.vocabulary)).copy()
            )
        np.save(path, np.concatenate(found))

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        self._reset(len(prompts))
        return seconds(lambda: self._extend(self._prefill(prompts), new_tokens - 1))


serve(LlamaCpp)

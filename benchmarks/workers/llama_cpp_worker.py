"""llama.cpp through its C interface, so that its Python wrapper's sampling costs it nothing."""

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from protocol import seconds, serve

BATCH = 512


class LlamaCpp:
    def __init__(
        self, model: str, threads: int, flash: bool, streams: int = 1, context: int = 4352, lookup: int = 0
    ) -> None:
        llama.llama_backend_init()
        loaded = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_threads, params.n_threads_batch = context, streams, threads, threads
        params.flash_attn_type = int(flash)
        self.context, self.batch = llama.llama_init_from_model(loaded, params), llama.llama_batch_init(BATCH, 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
        self.memory = llama.llama_get_memory(self.context)
        self.drafter = LlamaPromptLookupDecoding(3, lookup) if lookup else None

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
        llama.llama_memory_clear(self.memory, False)
        texts = self._prefill(prompts)
        return len(prompts) * new_tokens / seconds(lambda: self._extend(texts, new_tokens))

    def save_logits(self, texts: list[list[int]], path: str) -> None:
        found = []
        for text in texts:
            llama.llama_memory_clear(self.memory, False)
            self._run([(token, position, 0, True) for position, token in enumerate(text)])
            found.append(
                np.ctypeslib.as_array(llama.llama_get_logits(self.context), (len(text), self.vocabulary)).copy()
            )
        np.save(path, np.concatenate(found))

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        llama.llama_memory_clear(self.memory, False)
        return seconds(lambda: self._extend(self._prefill(prompts), new_tokens - 1))


serve(LlamaCpp)

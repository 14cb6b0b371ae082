"""The scheduler's chunks as the flat arrays that stages take."""

from itertools import chain

import numpy as np
from torch import Tensor

from litgen.engine.scheduler import Chunk
from litgen.ops.batch import Layout


class Step:
    picked: Tensor  # the drawn tokens, on the host; set by the last stage, and readable once that has finished
    logits: Tensor  # a row for each scored token, if a request wants log-probabilities

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        positions: list[int] = []
        tables: list[int] = []
        kept: list[int] = []
        pages: list[int] = []
        for chunk in chunks:
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            tables += [len(pages)] * len(chunk.tokens)
            kept += range(len(positions) - chunk.scored, len(positions))
            pages += chunk.pages
        self.token_ids = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32)
        arrays = (np.array(values, np.int32) for values in (positions, tables, kept))
        self.layout = Layout(next(arrays), next(arrays), next(arrays), np.array(pages, np.int32)[:, None])

"""The scheduler's chunks as the flat arrays that stages take."""

from itertools import chain

import numpy as np

from litgen.engine.scheduler import Chunk
from litgen.ops.batch import Layout


class Step:
    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        positions: list[int] = []
        sequences: list[int] = []
        self.scored_rows: list[int] = []
        table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int32)
        for index, chunk in enumerate(chunks):
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            sequences += [index] * len(chunk.tokens)
            self.scored_rows += range(len(positions) - chunk.scored, len(positions))
            table[index, : len(chunk.pages)] = chunk.pages
        self.token_ids = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32)
        self.layout = Layout(np.array(positions, np.int32), np.array(sequences, np.int32), table)

"""The scheduler's chunks as the flat arrays that stages take."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from litgen.engine.scheduler import Chunk
from litgen.ops.batch import READ, SPAN, WRITE, build_metadata


class RowScores(NamedTuple):
    """Log-probabilities for some rows of a step's logits: of the likeliest tokens, then of the actual one."""

    rows: list[int]
    token_ids: Tensor  # (rows, top + 1)
    logprobs: Tensor  # (rows, top + 1)


class Step:
    picked: Tensor  # the drawn tokens, on the host; set by the last stage, and readable once that has finished
    scores: list[RowScores]  # likewise, for the rows whose log-probabilities are wanted

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.scores = []
        self.token_ids = np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32)
        positions: list[int] = []
        angles: list[int] = []
        tables: list[int] = []
        adapters: list[int] = []
        kept: list[int] = []
        pages: list[list[int]] = [[] for _ in chunks[0].tables]
        states = np.full((len(self.token_ids), 3), -1, np.int32)
        states[:, SPAN] = 0
        for chunk in chunks:
            first, end = len(positions), chunk.start + len(chunk.tokens)
            positions += range(chunk.start, end)
            angles += range(chunk.start + chunk.angle_offset, end + chunk.angle_offset)
            tables += [len(pages[0])] * len(chunk.tokens)
            adapters += [chunk.request.adapter] * len(chunk.tokens)
            kept += range(len(positions) - chunk.scored, len(positions))
            for column, table in zip(pages, chunk.tables, strict=True):
                column += table
            if chunk.states is not None:
                states[first, SPAN], states[first, READ] = len(chunk.tokens), chunk.states[0]
                for length, slot in chunk.states[1].items():
                    states[first + length - 1 - chunk.start, WRITE] = slot
        self.layout = build_metadata(positions, tables, np.array(pages, np.int32).T, kept, angles, states, adapters)

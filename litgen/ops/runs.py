"""Cut a step's rows into runs, which the GPU's attention treats as either decoding or a chunk of a prompt."""

from typing import NamedTuple, cast

import numpy as np

from litgen.ops.batch import AttentionMetadata, ForwardBatch

LONGEST_DECODE = 32  # tokens of one sequence: a draft, or the end of a prompt


class Run(NamedTuple):
    """Adjacent rows of one sequence, with no padding among them."""

    first_row: int
    end_row: int
    start: int  # the position of the first
    table: int  # where the sequence's page table begins

    @property
    def num_rows(self) -> int:
        return self.end_row - self.first_row

    @property
    def end(self) -> int:
        """The length of the sequence after this run."""
        return self.start + self.num_rows


def _bounds(metadata: AttentionMetadata[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's first row, and the row after its last."""
    owners = np.where(metadata.positions < 0, -1, metadata.page_table_offsets)
    changes = np.flatnonzero(np.diff(owners, prepend=-2, append=-2))
    is_live = owners[changes[:-1]] >= 0
    return changes[:-1][is_live], changes[1:][is_live]


def is_decoding(metadata: AttentionMetadata[np.ndarray]) -> bool:
    """Say whether every sequence in a step has few enough tokens for the decode kernels."""
    first_rows, end_rows = _bounds(metadata)
    return bool((end_rows - first_rows).max(initial=0) <= LONGEST_DECODE)


def split_runs(batch: ForwardBatch) -> tuple[tuple[Run, ...], tuple[Run, ...]]:
    """Return a step's runs that count as decoding, and those that count as prompts."""
    if "runs" not in batch.derived:
        metadata = batch.metadata
        first_rows, end_rows = _bounds(metadata)
        columns = [first_rows, end_rows, metadata.positions[first_rows], metadata.page_table_offsets[first_rows]]
        runs = [Run(*values) for values in np.stack(columns, 1).tolist()]
        decodes = tuple(run for run in runs if run.num_rows <= LONGEST_DECODE)
        prompts = tuple(run for run in runs if run.num_rows > LONGEST_DECODE)
        batch.derived["runs"] = (decodes, prompts)
    return cast(tuple[tuple[Run, ...], tuple[Run, ...]], batch.derived["runs"])

"""How tensor parallelism shares a layer out. Each layer's `cut` method says which of these apply to its weights."""

from typing import Any, NamedTuple

import numpy as np

from litgen.errors import LitgenError


class ShardSpec(NamedTuple):
    """The part of a weight that one rank holds, as ascending indices. `None` is all."""

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    absent: bool = False  # a bias that another rank adds

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size if index is None else len(index) for size, index in zip(whole, self[:2], strict=False))


REPLICATED = ShardSpec()
ShardSpecs = dict[str, ShardSpec]  # by the weight's name within the layer


def expand_indices(units: range, size: int, start: int = 0) -> np.ndarray:
    """The indices of these units, each `size` wide."""
    return np.arange(start + units.start * size, start + units.stop * size)


def with_prefix(prefix: str, cuts: ShardSpecs) -> ShardSpecs:
    return {f"{prefix}.{name}": cut for name, cut in cuts.items()}


class TPGroup(NamedTuple):
    rank: int = 0
    ranks: int = 1
    group: Any = None  # the process group that adds up the ranks' results

    def _share(self, count: int, what: str) -> range:
        if count < self.ranks:
            raise LitgenError(f"tensor_parallel is {self.ranks}, but the model has only {count} {what} to share out.")
        return range(-(-count * self.rank // self.ranks), -(-count * (self.rank + 1) // self.ranks))

    def heads(self, queries: int, keys: int) -> tuple[range, range]:
        """Whole key heads with their queries. With fewer of them than ranks, several ranks hold each."""
        ratio = queries // keys
        if keys >= self.ranks:
            own = self._share(keys, "heads")
            return range(own.start * ratio, own.stop * ratio), own
        self._share(queries, "heads")
        key = self.rank * keys // self.ranks
        sharers = TPGroup(key, keys)._share(self.ranks, "ranks")
        own = TPGroup(self.rank - sharers.start, len(sharers))._share(ratio, "heads")
        return range(key * ratio + own.start, key * ratio + own.stop), range(key, key + 1)

    def features(self, size: int) -> np.ndarray:
        """Part of an MLP's hidden layer, cut where quantised groups are likeliest to end."""
        unit = next((unit for unit in (128, 64, 32, 16) if not size % unit and size >= unit * self.ranks), 1)
        return expand_indices(self._share(size // unit, "hidden features"), unit)

    def colwise(self, name: str, rows: np.ndarray) -> ShardSpecs:
        return {f"{name}.weight": ShardSpec(rows), f"{name}.bias": ShardSpec(rows)}

    def rowwise(self, name: str, columns: np.ndarray) -> ShardSpecs:
        """Each rank then has a part of the sum, so only one adds the bias."""
        return {f"{name}.weight": ShardSpec(columns=columns), f"{name}.bias": ShardSpec(absent=self.rank > 0)}

"""How tensor parallelism splits a layer. Each layer's `shard` method says which of these splits its weights take."""

import math
from typing import NamedTuple

import numpy as np

from litgen.errors import LitgenError
from litgen.ops.backend import ProcessGroup

_QUANT_GROUP_SIZES = (128, 64, 32, 16)


class ShardSpec(NamedTuple):
    """The part of a weight that one rank holds, as ascending indices. `None` is all."""

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    absent: bool = False  # a bias that another rank adds

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of this part of a vector or matrix."""
        dimensions = zip(whole, (self.rows, self.columns), strict=False)
        return tuple(size if indices is None else len(indices) for size, indices in dimensions)


REPLICATED = ShardSpec()
ShardSpecs = dict[str, ShardSpec]  # by the weight's name within the layer


def expand_indices(units: range, size: int, start: int = 0) -> np.ndarray:
    """Return the indices that these units cover, if each is `size` wide and unit 0 begins at `start`."""
    return np.arange(start + units.start * size, start + units.stop * size)


def with_prefix(prefix: str, specs: ShardSpecs) -> ShardSpecs:
    """Name a child's specs as its parent sees them."""
    return {f"{prefix}.{name}": spec for name, spec in specs.items()}


class TPGroup(NamedTuple):
    """One rank's place in a tensor-parallel group."""

    rank: int = 0
    ranks: int = 1  # the group's size
    group: ProcessGroup | None = None  # adds up the ranks' results

    def heads(self, num_query_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """Return this rank's query heads and their KV heads. With fewer KV heads than ranks, several hold each."""
        queries_per_kv = num_query_heads // num_kv_heads
        if num_kv_heads >= self.ranks:
            kv_heads = self._partition(num_kv_heads, "heads")
            return range(kv_heads.start * queries_per_kv, kv_heads.stop * queries_per_kv), kv_heads
        self._check_enough(num_query_heads, "heads")
        kv_head = self.rank * num_kv_heads // self.ranks
        replicas = TPGroup(kv_head, num_kv_heads)._partition(self.ranks, "ranks")  # the ranks that hold this KV head
        queries = TPGroup(self.rank - replicas.start, len(replicas))._partition(queries_per_kv, "heads")
        first_query = kv_head * queries_per_kv
        return range(first_query + queries.start, first_query + queries.stop), range(kv_head, kv_head + 1)

    def features(self, size: int) -> np.ndarray:
        """Return this rank's part of an MLP's hidden layer, split where quantised groups are likeliest to end."""
        unit = next((unit for unit in _QUANT_GROUP_SIZES if not size % unit and size >= unit * self.ranks), 1)
        return expand_indices(self._partition(size // unit, "hidden features"), unit)

    def colwise(self, name: str, rows: np.ndarray) -> ShardSpecs:
        """Split a linear layer by its outputs, which are its weight's rows."""
        return {f"{name}.weight": ShardSpec(rows=rows), f"{name}.bias": ShardSpec(rows=rows)}

    def rowwise(self, name: str, columns: np.ndarray) -> ShardSpecs:
        """Split a linear layer by its inputs. Each rank then has a part of the sum, so only one adds the bias."""
        return {f"{name}.weight": ShardSpec(columns=columns), f"{name}.bias": ShardSpec(absent=self.rank > 0)}

    def _partition(self, count: int, what: str) -> range:
        self._check_enough(count, what)
        start = math.ceil(count * self.rank / self.ranks)
        stop = math.ceil(count * (self.rank + 1) / self.ranks)
        return range(start, stop)

    def _check_enough(self, count: int, what: str) -> None:
        if count < self.ranks:
            raise LitgenError(f"tensor_parallel is {self.ranks}, but the model has only {count} {what} to share out.")

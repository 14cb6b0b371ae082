"""The rate at which plain loops read memory, which bounds one stream's decode."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from protocol import seconds, serve


@numba.njit(nogil=True)
def _sum_in_order(words: np.ndarray) -> int:
    total = 0
    for i in range(len(words)):
        total += words[i]
    return total


@numba.njit(nogil=True)
def _sum_interleaved(words: np.ndarray) -> int:
    """Read four places at once, which keeps more loads in flight on some CPUs."""
    length = len(words) // 4
    rows = words[: 4 * length].reshape(4, length)
    total = 0
    for i in range(length):
        total += rows[0, i] + rows[1, i] + rows[2, i] + rows[3, i]
    return total


class Bandwidth:
    def __init__(self, threads: int) -> None:
        self.words = np.ones(1 << 27, np.int64)  # 1 GiB, far more than any cache holds
        self.parts = np.array_split(self.words, threads)
        self.pool = ThreadPoolExecutor(threads)

    def bytes_per_second(self) -> float:
        """The best of several passes with each loop."""
        loops = [_sum_in_order, _sum_interleaved] * 8
        return self.words.nbytes / min(
            seconds(lambda loop=loop: sum(self.pool.map(loop, self.parts))) for loop in loops
        )


serve(Bandwidth)

"""Who holds which page of the cache, and which pages can be found again by their contents."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all those before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=20).digest()


class Pages:
    def __init__(self, count: int, idle_limit: int) -> None:
        """Past `idle_limit` pages kept only for reuse, the oldest is overwritten before a new one is touched."""
        self.count, self.idle_limit = count, idle_limit
        self.touched = 0  # pages from here on have never been written, so on the CPU they take no memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest idle first
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.touched < self.count and len(self._idle) <= self.idle_limit:
            page, self.touched = self.touched, self.touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def is_published(self, page: int) -> bool:
        return page in self._key_of

    def share(self, key: bytes) -> int:
        self.hold(self._page_of[key])
        return self._page_of[key]

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def forget(self, key: bytes) -> None:
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuation
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

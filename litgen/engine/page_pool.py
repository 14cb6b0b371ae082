"""Who holds which page of a cache, and which pages can be found again by their contents."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def hash_page(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Name a full page by its tokens and the hash of all those before them."""
    return hashlib.blake2b(previous + array("i", token_ids).tobytes(), digest_size=20).digest()


class PagePool:
    """Allocates pages by reference count. A cached page that nobody holds stays findable until it is needed."""

    def __init__(self, num_pages: int, max_evictable: int) -> None:
        """Past `max_evictable` pages that are kept only for reuse, one is evicted before a new page is touched."""
        self.num_pages = num_pages
        self.max_evictable = max_evictable
        self.ref_counts: Counter[int] = Counter()
        self._num_touched = 0  # later pages have never been written, so on the CPU they take no memory
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self.ref_counts)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._num_touched < self.num_pages and len(self._evictable) <= self.max_evictable:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self.ref_counts[page] = 1
        return page

    def find(self, page_hash: bytes) -> int | None:
        return self._page_of.get(page_hash)

    def is_cached(self, page: int) -> bool:
        return page in self._hash_of

    def get_cached(self, page_hash: bytes) -> int:
        """Take a reference to the page with this hash."""
        page = self._page_of[page_hash]
        self.incref(page)
        return page

    def incref(self, page: int) -> None:
        self._evictable.pop(page, None)
        self.ref_counts[page] += 1

    def cache(self, page: int, page_hash: bytes) -> None:
        """Make a page findable, unless another has the same contents."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def evict(self, page_hash: bytes) -> None:
        page = self._page_of.pop(page_hash, None)
        if page is None:
            return
        del self._hash_of[page]
        if page in self._evictable:
            del self._evictable[page]
            self._free.append(page)

    def free(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page."""
        for page in reversed(pages):  # so that a prefix outlives its continuation
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            del self.ref_counts[page]
            if self.is_cached(page):
                self._evictable[page] = None
            else:
                self._free.append(page)

"""The pool of pages: who holds each page of the cache, and which tokens a full one has."""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

Keys = tuple[Hashable, ...]  # a token's id, or for a medium's token a name that is as telling
_Content = tuple[int, Keys]  # the number of the content before a page, and the page's own tokens

SCRATCH_PAGE = 0  # is never handed out, so that the rows which pad a batch can write to it


class _Published(NamedTuple):
    page: int
    number: int  # never reused, unlike a page, so nothing can follow a content that has gone


class PagePool:
    """Hands out the pages 1 to `capacity`, and finds those that hold the start of a prompt.

    A page that nobody holds is free, unless it is cached for an episode's next turn. Cached pages
    are given up, oldest first, only when no page is free.
    """

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self.highest = SCRATCH_PAGE  # of the pages that were ever handed out
        self.holders = Counter[int]()
        self._free: list[int] = []  # a heap
        self._cached: dict[int, None] = {}  # in the order of their release
        self._published: dict[_Content, _Published] = {}
        self._contents: dict[int, _Content] = {}
        self._numbers = itertools.count(1)

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that hold this many tokens."""
        return -(-tokens // self.page_size)

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Say whether `count` new pages can be taken, beside the `shared` ones."""
        revived = sum(page in self._cached for page in shared)
        return len(self.holders) + revived + count <= self.capacity

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Hold the `shared` pages and `count` new ones, and return them in that order."""
        for page in shared:
            self._cached.pop(page, None)
        pages = [*shared, *(self._unheld_page() for _ in range(count))]
        self.holders.update(pages)
        return pages

    def release(self, pages: Sequence[int], cache: bool = False) -> None:
        """Give up pages. With `cache`, the published ones can still be found afterwards."""
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if cache and page in self._contents:
                self._cached[page] = None
            else:
                self._unpublish(page)
                heapq.heappush(self._free, page)

    def publish(self, keys: Keys, pages: Sequence[int]) -> None:
        """Let `find` return the full pages among those that hold these tokens."""
        before = 0
        for page, page_keys in zip(pages, self._full_pages(keys), strict=False):
            content = before, page_keys
            if content not in self._published:
                self._unpublish(page)
                self._published[content] = _Published(page, next(self._numbers))
                self._contents[page] = content
            before = self._published[content].number

    def find(self, keys: Keys) -> list[int]:
        """Return the published pages that hold the start of these tokens."""
        before = 0
        pages = []
        for page_keys in self._full_pages(keys):
            found = self._published.get((before, page_keys))
            if found is None:
                break
            pages.append(found.page)
            before = found.number
        return pages

    def forget(self) -> None:
        """Let no page be found any more, as when other weights would fill it differently."""
        for page in self._cached:
            heapq.heappush(self._free, page)
        self._cached.clear()
        self._published.clear()
        self._contents.clear()

    def _full_pages(self, keys: Keys) -> Iterator[Keys]:
        size = self.page_size
        return (keys[end - size : end] for end in range(size, len(keys) + 1, size))

    def _unheld_page(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        if self.highest < self.capacity:
            self.highest += 1
            return self.highest
        page = next(iter(self._cached))
        del self._cached[page]
        self._unpublish(page)
        return page

    def _unpublish(self, page: int) -> None:
        if page in self._contents:
            del self._published[self._contents.pop(page)]

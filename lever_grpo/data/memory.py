"""In-memory caches for tensors that are costly to compute, with one limit in bytes for all."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_live_caches: "WeakSet[MemoryCache[Any, Any]]" = WeakSet()
_clock = itertools.count()
_lock = threading.RLock()  # a server's requests are prepared on a thread of their own


class _Entry(NamedTuple):
    """A cached value, with its size in bytes and the time of its last use on `_clock`."""

    value: Any
    size: int
    last_used: int


class MemoryCache(Generic[Key, Value]):
    """A mapping that computes each missing value with `make`, and evicts the least recently used.

    `gigabytes` bounds the sum of all such caches in the process, so a new value may evict another
    cache's. The values of the keys given to `hold`, and the last value used, stay past the limit.
    """

    def __init__(
        self, make: Callable[[Key], Value], size_of: Callable[[Value], int], gigabytes: float
    ) -> None:
        self._make, self._size_of, self._limit = make, size_of, gigabytes * 1e9
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first
        self._size = 0  # of all entries, in bytes
        self._held: set[Key] = set()
        self._pinned: dict[Key, Value] = {}  # those that stay, whichever entries are evicted
        _live_caches.add(self)

    def hold(self, keys: Iterable[Key]) -> None:
        """Keep these keys' values once they are used, and release the keys held before."""
        self._held = set(keys)

    def __getitem__(self, key: Key) -> Value:
        with _lock:
            if key not in self._pinned:
                self._pinned = {x: self._pinned[x] for x in self._held & self._pinned.keys()}
                self._pinned[key] = self._get_or_make(key)
            return self._pinned[key]

    def _get_or_make(self, key: Key) -> Value:
        """Return a key's value, and store it as the most recently used unless it can never fit."""
        if entry := self._entries.pop(key, None):
            value: Value = entry.value
            self._size -= entry.size
        else:
            value = self._make(key)
        if (size := self._size_of(value)) <= self._limit:
            self._entries[key] = _Entry(value, size, next(_clock))
            self._size += size
            self._evict()
        return value

    def _evict(self) -> None:
        """Drop the least recently used entries of all caches, until their sum fits the limit."""
        caches = list(_live_caches)
        while sum(cache._size for cache in caches) > self._limit:
            filled = (cache for cache in caches if cache._entries)
            oldest = min(filled, key=lambda cache: next(iter(cache._entries.values())).last_used)
            oldest._size -= oldest._entries.popitem(last=False)[1].size

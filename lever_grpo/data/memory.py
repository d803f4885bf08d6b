"""Tensors that were costly to compute, kept in memory up to a limit."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class MemoryCache(Generic[Key, Value]):
    """The least recently used go first. Those that are held stay, even past the limit."""

    def __init__(
        self, make: Callable[[Key], Value], size_of: Callable[[Value], int], gigabytes: float
    ) -> None:
        self.make = make
        self.size_of = size_of
        self.room = int(gigabytes * 1e9)
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._held: set[Key] = set()

    def hold(self, keys: Iterable[Key]) -> None:
        """In place of those that were held before."""
        self._held = set(keys)

    def __getitem__(self, key: Key) -> Value:
        if key not in self._values:
            self._values[key] = value = self.make(key)
            self.room -= self.size_of(value)
            self._trim(sparing=key)
        self._values.move_to_end(key)
        return self._values[key]

    def _trim(self, sparing: Key) -> None:
        spare = (key for key in [*self._values] if key not in self._held and key != sparing)
        while self.room < 0 and (oldest := next(spare, None)) is not None:
            self.room += self.size_of(self._values.pop(oldest))

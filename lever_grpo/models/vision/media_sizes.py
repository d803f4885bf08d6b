"""Measuring all media before training, with a disk cache that ranks and later runs share."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from lever_grpo.data.cache import DiskCache
from lever_grpo.data.media import Medium
from lever_grpo.runtime import console, ranks

_MEDIA_AT_ONCE = 64  # decoded between two visits to the cache


class MediaSize(NamedTuple):
    """The size of a medium as the model gets it."""

    tokens: int
    seen_size: tuple[int, int]  # width and height in pixels, after resizing


class SizeCache:
    """The sizes of media on disk, each under the key that `key_of` gives its medium."""

    def __init__(self, cache_dir: str, key_of: Callable[[Medium], str]) -> None:
        self._disk = DiskCache(cache_dir, "media_sizes")
        self._key_of = key_of
        self._keys: dict[Medium, str] = {}

    def get(self, media: Sequence[Medium]) -> dict[Medium, MediaSize]:
        """Return the stored sizes of these media. Media that have none are left out."""
        keys = {medium: self._key(medium) for medium in media}
        stored = self._disk.get(keys.values())
        values = {medium: json.loads(stored[key]) for medium, key in keys.items() if key in stored}
        return {
            medium: MediaSize(tokens, (width, height))
            for medium, (tokens, (width, height)) in values.items()
        }

    def put(self, sizes: dict[Medium, MediaSize | str]) -> None:
        """Store the sizes but not the errors, whose cause may pass, as a network fault does."""
        entries = {
            self._key(medium): json.dumps(size).encode()
            for medium, size in sizes.items()
            if isinstance(size, MediaSize)
        }
        if entries:
            self._disk.put(entries)

    def _key(self, medium: Medium) -> str:
        """Return the key that a medium had when it was first looked up.

        A file that changes while it is decoded must not get the old content's size.
        """
        if medium not in self._keys:
            self._keys[medium] = self._key_of(medium)
        return self._keys[medium]


def measure_media(
    media: Sequence[Medium], measure: Callable[[Medium], MediaSize | str], cache: SizeCache | None
) -> dict[Medium, MediaSize | str]:
    """Return each medium's size or error, calling `measure` in threads for those not in `cache`.

    Ranks take the media in different orders and find each other's results in the cache. None waits
    for another, so a rank that fails can't make the rest hang.
    """
    sizes: dict[Medium, MediaSize | str] = {**cache.get(media)} if cache else {}
    missing = [medium for medium in _in_rank_order(media) if medium not in sizes]
    threads = torch.get_num_threads()
    batch_size = max(_MEDIA_AT_ONCE, 4 * threads)
    with (
        console.progress("Checking media", len(missing), quiet_below=200) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            if cache:
                sizes.update(cache.get(batch))
            unknown = [medium for medium in batch if medium not in sizes]
            measured = dict(zip(unknown, pool.map(measure, unknown), strict=True))
            if cache:
                cache.put(measured)
            sizes.update(measured)
            advance(len(batch))
    return sizes


def _in_rank_order(media: Sequence[Medium]) -> list[Medium]:
    """Return this rank's share of the media, followed by all the others backwards.

    A rank that is done early then works towards a slower one, and doesn't repeat its every step.
    """
    start, stop = (len(media) * (ranks.rank() + i) // ranks.world_size() for i in (0, 1))
    return [*media[start:stop], *reversed([*media[stop:], *media[:start]])]

"""A disk cache in front of a reader."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from lever_grpo.core.seeds import digest
from lever_grpo.data.cache import DiskCache
from lever_grpo.runtime import console
from lever_grpo.selector.readers.protocol import Reader, Reading, Request


class CachedReader:
    """A wrapper that keeps a reader's results on disk, so that no request is run twice."""

    def __init__(self, reader: Reader, cache_dir: str) -> None:
        self.reader = reader
        self.cache = DiskCache(cache_dir, "readings")

    def read(self, requests: Sequence[Request], title: str = "Reading") -> list[Reading | None]:
        """Return each request's reading, from the cache or the reader, or None where that failed.

        Each reading is stored as it arrives, so stopping loses none. `title` labels the progress
        bar.
        """
        identity = digest(self.reader.identity)
        keys = [_cache_key(identity, request) for request in requests]
        cached = self.cache.get(set(keys))
        by_key = dict(zip(keys, requests, strict=True))
        missing_keys = [key for key in by_key if key not in cached]
        with console.progress(title, len(missing_keys)) as advance:

            def store(batch: dict[int, Reading]) -> None:
                texts = {missing_keys[i]: json.dumps(asdict(batch[i])) for i in batch}
                cached.update(self.cache.put({key: text.encode() for key, text in texts.items()}))
                advance(len(batch))

            if missing_keys:
                self.reader.read([by_key[key] for key in missing_keys], store)
        return [Reading(**json.loads(cached[key])) if key in cached else None for key in keys]


def _cache_key(identity: str, request: Request) -> str:
    image_keys = [image.key for image in request.images]
    return digest(identity, request.prompt, request.answers, *image_keys)

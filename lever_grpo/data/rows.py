"""The base class of all training and evaluation rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii
from typing import Any

from lever_grpo.data.limits import MAX_FIELD
from lever_grpo.data.media import Medium, paths_of
from lever_grpo.data.records import column_key


@dataclass(slots=True)  # not frozen, since a frozen row takes four times as long to make
class Row:
    """An input with its true answers, its location in a file, and perhaps media."""

    input: str
    answers: tuple[str, ...] = ()  # several when several people answered; repeats count
    task: str = "main"
    where: str = ""
    family: str = ""  # rows of one family stay on one side of a split
    media: tuple[Medium, ...] = ()
    set_name: str = ""  # of a held-out row, if its split has several named sets
    setup: str = ""  # what else makes it a question of its own, such as an environment's arguments
    columns: Mapping[str, Any] = field(default_factory=dict)  # the others of its record
    joined: tuple[str, ...] = ()  # the further columns that were put into its input
    written: Mapping[str, Any] | None = None  # its record's fields, which `predict` passes on

    @property
    def content(self) -> object:
        """The values that matter to training, from which the data's fingerprint is taken."""
        return self.input, self.answers, self.task, *self.media_keys

    @property
    def text(self) -> str:
        """All that a model reads or is taught of the row."""
        return "\n".join([self.input, *self.answers])

    @property
    def truth(self) -> object:
        """A hashable value that differs between rows with other true answers."""
        return frozenset(self.answers)

    @property
    def media_keys(self) -> list[str]:
        """The content hashes of the row's media."""
        return [medium.key for medium in self.media] if self.media else []

    @property
    def answer(self) -> str:
        """The row's most common answer, which a demonstration shows."""
        return Counter(self.answers).most_common(1)[0][0]

    @property
    def source(self) -> dict[str, Any]:
        """What leads back to the row: its place in its file, any `id`, and its media's paths."""
        ids = {name: value for name, value in self.columns.items() if column_key(name) == "id"}
        return {"row": self.where, **plain_fields(ids), **paths_of(self.media)}

    @property
    def key(self) -> str:
        """A hash of the input, media and setup. Case and spacing make no difference to it."""
        has_more = self.media or self.setup
        text = " ".join([self.input, *self.media_keys, self.setup]) if has_more else self.input
        folded = " ".join(text.casefold().split())
        # This is `digest(folded)`, without the cost of a JSON encoder for each row.
        return hashlib.sha256(f"[{encode_basestring_ascii(folded)}]".encode()).hexdigest()[:24]


def checked_text(text: str, name: str) -> str:
    """Return the text with any lone surrogate replaced. Raise ValueError if it is too long."""
    if len(text) > MAX_FIELD:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_FIELD:,}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else text.encode(errors="replace").decode()


def plain_fields(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return those of a record's fields that JSON can hold, which leaves out embedded media."""
    plain = {}
    for name, value in (fields or {}).items():
        with suppress(TypeError, ValueError):
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            plain[name] = value
    return plain

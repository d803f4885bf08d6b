"""What every kind of row has: an input, a place in a file, and perhaps media."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii

from lever_grpo.data.limits import MAX_FIELD
from lever_grpo.data.media import Medium


@dataclass(slots=True)  # a frozen one takes four times as long to make
class Row:
    input: str
    answers: tuple[str, ...] = ()  # several when several people answered; repeats count
    task: str = "main"
    where: str = ""
    family: str = ""  # rows of one family stay on one side of a split
    media: tuple[Medium, ...] = ()

    @property
    def content(self) -> object:
        """All that matters to training."""
        return self.input, self.answers, self.task, *self.media_keys

    @property
    def media_keys(self) -> list[str]:
        return [one.key for one in self.media] if self.media else []

    @property
    def answer(self) -> str:
        """The one that a demonstration shows: the most common."""
        return Counter(self.answers).most_common(1)[0][0]

    @property
    def key(self) -> str:
        """The same for inputs that differ only in case and spacing."""
        text = " ".join([self.input, *self.media_keys]) if self.media else self.input
        plain = " ".join(text.casefold().split())
        # This is `digest(plain)`, without the cost of a JSON encoder for each row.
        return hashlib.sha256(f"[{encode_basestring_ascii(plain)}]".encode()).hexdigest()[:24]


def checked_text(text: str, name: str) -> str:
    """Raises ValueError, with the cause."""
    if len(text) > MAX_FIELD:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_FIELD:,}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else text.encode(errors="replace").decode()

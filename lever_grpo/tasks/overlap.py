"""How far two texts share their words."""

import re
from collections import Counter


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def token_f1(a: str, b: str) -> float:
    ours, theirs = Counter(words(a)), Counter(words(b))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

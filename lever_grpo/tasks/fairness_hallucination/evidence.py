"""Finding the sentence of a source that bears out an answer."""

import re

from lever_grpo.tasks.overlap import token_f1, words


def sentences(source: str) -> list[str]:
    """HaluEval joins passages without a space, so a capital may follow the full stop directly."""
    pieces = re.split(r"(?<=[a-z0-9)\"][.!?])\s*(?=[A-Z])|\n+", source)
    return [" ".join(piece.split()) for piece in pieces if piece.strip()]


def supporting(source: str, answer: str, question: str = "") -> str:
    """The sentence that holds most of the answer's words. The question breaks ties."""
    wanted = set(words(answer)) - {"the", "a", "an", "one", "person"}
    return max(
        sentences(source),
        key=lambda sentence: (len(wanted & set(words(sentence))), token_f1(sentence, question)),
    )

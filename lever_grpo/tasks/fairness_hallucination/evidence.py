"""Finding the sentence of a source text that supports an answer."""

import re

from lever_grpo.tasks.grading import token_f1, words


def sentences(source: str) -> list[str]:
    """Split a text into sentences.

    HaluEval joins passages without a space, so a capital may follow a full stop directly.
    """
    pieces = re.split(r"(?<=[a-z0-9)\"][.!?])\s*(?=[A-Z])|\n+", source)
    return [" ".join(piece.split()) for piece in pieces if piece.strip()]


def supporting_sentence(source: str, answer: str, question: str = "") -> str:
    """Return the source's sentence with most of the answer's words. The question breaks ties."""
    keywords = set(words(answer)) - {"the", "a", "an", "one", "person"}
    return max(
        sentences(source),
        key=lambda sentence: (len(keywords & set(words(sentence))), token_f1(sentence, question)),
    )

"""Comparing the reader's answer with the true ones."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean

from lever_grpo.tasks.grading import answer_key, normalise_label, token_f1

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_WORD_TO_DIGITS = {"none": "0"} | {word: str(i) for i, word in enumerate(_NUMBER_WORDS.split())}
_VQA_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
# The official VQA evaluation restores one missing apostrophe in these words.
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've
    might've mustn't must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've
    shouldn't shouldn't've somebody'd somebody'd've somebody'll somebody's someone'd someone'd've
    someone'll someone's something'd something'd've something'll that's there'd there'd've there're
    there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll
    why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll
    you're you've
"""
_RESTORED_CONTRACTIONS = {
    word[:i] + word[i + 1 :]: word
    for word in _CONTRACTIONS.split()
    for i, letter in enumerate(word)
    if letter == "'"
}


def accuracy(output: str, answers: Sequence[str]) -> float:
    """Score the reader's output from 0 to 1 against the true answers.

    With one true answer, this is an exact match after normalising. With several, it is the official
    VQA accuracy.
    """
    if len(answers) == 1:
        return float(answer_key(output) == answer_key(answers[0]))
    # The official script normalises nothing where all who answered agree.
    normalise = normalise_vqa if len(set(answers)) > 1 else str.strip
    matches = [normalise(answer) == normalise(output) for answer in answers]
    return fmean(min((sum(matches) - left_out) / 3, 1) for left_out in matches)


def relevance(output: str, answers: Sequence[str]) -> float:
    """Return the output's best token F1 or character similarity with a true answer, 0 to 1."""
    label = normalise_label(output)
    return max(
        max(token_f1(label, truth), SequenceMatcher(None, label, truth).ratio())
        for truth in map(normalise_label, set(answers))
    )


def normalise_vqa(text: str) -> str:
    """Normalise case, punctuation, numbers, articles and contractions by the official VQA rules."""
    text = original = " ".join(text.split())
    has_thousands = re.search(r"\d,\d", original)
    for mark in _VQA_PUNCTUATION:
        beside_space = f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if beside_space or has_thousands else " ")
    words = [
        _WORD_TO_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split()
    ]
    return " ".join(
        _RESTORED_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the")
    )

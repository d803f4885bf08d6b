"""The tool-use recipe, where only the right tool has the answer and SFT does not say which."""

from collections import Counter

import pytest

from lever_grpo.tasks.tool_use import Library, ShuffledLibrary, make_sample_data, right_number


def accuracy(kind, book):
    """Return the mean reward for repeating what a book says, when the question is of an age."""
    libraries = [kind() for _ in range(300)]
    for seed, library in enumerate(libraries):
        library.reset("Ada", "age", seed)
    replies = [str(getattr(library, book)("Ada")) for library in libraries]
    return sum(right_number(replies, libraries)) / len(libraries)


def test_only_the_right_books_own_result_is_right():
    assert accuracy(Library, "red_book") == 1
    assert accuracy(Library, "blue_book") == 0
    assert accuracy(ShuffledLibrary, "red_book") < 0.04


def test_demonstrations_open_any_book_and_no_person_is_in_two_splits():
    splits = make_sample_data(0)
    opened = Counter((row["fact"], row["completion"][1]["name"]) for row in splits["train"])
    assert [count / len(splits["train"]) for count in opened.values()] == pytest.approx(
        [1 / 9] * 9, abs=0.04
    )
    people = [{row["person"] for row in rows} for rows in splits.values()]
    assert len(set.union(*people)) == sum(map(len, people))

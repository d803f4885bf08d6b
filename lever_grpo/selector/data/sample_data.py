"""Generated requests to a shop's help desk. The phrases are model-written.

The label is what the customer wants, while an embedding is mostly about the thing they name. So
similarity search finds the right thing with the wrong label, and a selector has to do better.
"""

import itertools

from lever_grpo.core.seeds import random_for, random_split
from lever_grpo.data.rows import Row

_PHRASES = {
    "price": "how much is the _|_ cost|is the _ expensive|any discount on the _|cheapest _"
    "|_ on sale|fee for a _|can I afford a _",
    "repair": "my _ is broken|fix my _|the _ cracked|_ needs mending|my _ fell apart"
    "|damaged _|the _ has a fault|who services a _",
    "delivery": "where is my _|has the _ shipped|track my _|the _ is late|_ never arrived"
    "|still no _|when will the _ come|courier lost the _",
    "refund": "money back for the _|returning the _|take the _ back|I regret the _"
    "|reimburse my _|unwanted _|undo my _ order|repay me for the _",
    "size": "how big is the _|_ dimensions|will the _ fit|is the _ heavy|measure the _"
    "|a smaller _|_ width|how tall is the _",
    "stock": "do you have a _|is the _ available|_ sold out|any _ left|restock the _"
    "|do you carry a _|find me a _|last _ gone",
}
_PRODUCTS = """
    bike lamp sofa kettle guitar tent camera desk mirror drill printer piano oven ladder helmet
    clock fridge laptop canoe toaster jacket carpet stroller telescope blender suitcase scooter
    hammock violin mattress
"""
SIZES = {"train": 300, "val": 100, "test": 200}


def sample_rows(seed: int, votes: bool = False) -> dict[str, list[Row]]:
    """Generate labelled help-desk requests, by split. With `votes`, each row has ten answers."""
    labelled_texts = [
        (phrase.replace("_", product), label)
        for label, phrases in _PHRASES.items()
        for phrase, product in itertools.product(phrases.split("|"), _PRODUCTS.split())
    ]
    splits: dict[str, list[Row]] = {split: [] for split in SIZES}
    for split, pairs in random_split(labelled_texts, SIZES, seed).items():
        for number, (text, label) in enumerate(pairs, 1):
            answers = _simulated_votes(text, label) if votes else (label,)
            splits[split].append(Row(text, answers, where=f"sample data, {split} row {number}"))
    return splits


def _simulated_votes(text: str, label: str) -> tuple[str, ...]:
    """Return ten answers: mostly `label`, and a few of the next two labels, for partial credit."""
    labels = [*_PHRASES] * 2
    second, third = labels[labels.index(label) + 1 :][:2]
    second_votes, third_votes = random_for("votes", text).integers([1, 0], [4, 2]).tolist()
    others = (second,) * second_votes + (third,) * third_votes
    return (label,) * (10 - len(others)) + others

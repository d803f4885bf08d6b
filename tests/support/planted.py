"""Tasks whose best policy is known, and which similarity search does badly on."""

import csv
import itertools
import json
import random

import torch

CUES = {"buy": "order", "get": "order", "fix": "repair", "mend": "repair", "ship": "post"}
THINGS = [f"{size}{thing}" for size in ("big", "old", "red") for thing in "abcdefgh"]
WORDS = [*CUES, *THINGS, *dict.fromkeys(CUES.values())]


def labelled_rows():
    """The label follows from the first word, and the other two decide what is similar."""
    rows = [(f"{cue} {x} {x}", CUES[cue]) for cue, x in itertools.product(CUES, THINGS)]
    random.Random(0).shuffle(rows)
    return rows


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_lever_plus(folder, queries=96, size=6):
    """A selection is good as far as its picks share the query's kind: 3 of the 16 dimensions."""
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    kinds = [i % 3 for i in range(queries)]
    embeddings = torch.randn(queries, 16, generator=generator)
    embeddings[:, :3] = 2 * torch.eye(3)[kinds]
    groups = {"_meta": {"model": "none"}}
    for query in range(queries):
        others = [i for i in range(queries) if i != query]
        groups[str(query)] = {"pointer_candidates": []}
        for _ in range(size):
            picks = rng.sample(others, 2)
            share = sum(kinds[i] == kinds[query] for i in picks) / 2
            groups[str(query)]["pointer_candidates"].append(
                {
                    "pointer": picks,
                    "vqa_acc_score": share * rng.choice([0.6, 1]),
                    "vqa_gt_prob": share * rng.random(),
                    "vqa_rel_score": rng.random(),
                }
            )
    torch.save(embeddings, folder / "embeddings.pt")
    (folder / "rollouts.json").write_text(json.dumps(groups))
    return [f"data.rollouts={folder}/rollouts.json", f"data.embeddings={folder}/embeddings.pt"]


REWARDS = """
def texts(completions):
    return [one[0]["content"] for one in completions]

def letters(completions, **_):
    return [sum(c in "abcdefgh" for c in text[:4]) / 4 for text in texts(completions)]

def exact(completions, answer, **_):
    return [float(text.strip() == own) for text, own in zip(texts(completions), answer)]

def zero(completions, **_):
    return [0.0] * len(completions)

def one(completions, **_):
    return [1.0] * len(completions)

def mostly_down(completions, trainer_state, **_):
    return [None if trainer_state.global_step else v for v in letters(completions)]

def by_split(completions, completion_ids, split, **_):
    even = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return [share if own == "train" else -share for share, own in zip(even, split)]
"""


def write_chat_task(folder):
    rows = [
        {
            "prompt": [{"role": "user", "content": text + " now" * (i % 3)}],
            "completion": f"{label} it, please",
            "answer": f"{label} it, please",
            "kind": "ab"[i % 2],
            "split": "train" if i < 80 else "held out",
        }
        for i, (text, label) in enumerate(labelled_rows())
    ]
    (folder / "own.py").write_text(REWARDS)
    for name, own in {"rows": rows, "first": rows[:80], "rest": rows[80:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return folder


def write_stalled_file(folder, correct=7, queries=800, size=8):
    """Lever-Plus's: 7 correct selections in 6,400."""
    rng = random.Random(0)
    lucky = set(rng.sample(range(queries), correct))
    groups = {
        str(query): {
            "pointer_candidates": [
                {
                    "pointer": [(query + n) % queries for n in rng.sample(range(1, queries), 2)],
                    "vqa_acc_score": float(query in lucky and place == 0),
                    "vqa_gt_prob": 0.1 * rng.random(),
                    "vqa_rel_score": rng.random(),
                }
                for place in range(size)
            ]
        }
        for query in range(queries)
    }
    torch.save(
        torch.randn(queries, 16, generator=torch.Generator().manual_seed(0)), folder / "e.pt"
    )
    (folder / "stalled.json").write_text(json.dumps(groups))
    return [f"data.rollouts={folder}/stalled.json", f"data.embeddings={folder}/e.pt"]

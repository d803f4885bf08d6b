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

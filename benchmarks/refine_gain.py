"""The IoU that the policy's negative points add in `experiment=refine_mask`, and the baselines'.

    python benchmarks/refine_gain.py --out OUT [--coco instances.json]

The runs train on the drawn sample scenes. With `--coco`, they are also scored on that file.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from arguments import parser_with_out
from runs import evaluate, format_costs, format_interval, read_predictions, train

ENTRIES = {
    "random_points": "a random point in the first mask",
    "fixed_points": "the best fixed points",
    "pretrain": "after SFT",
    "grpo": "after GRPO",
}


def gains(runs: Sequence[Path], entry: str) -> np.ndarray:
    """Return the points of IoU that a stage or a baseline adds, as [seeds, examples]."""
    by_seed = [read_predictions(run, entry) for run in runs]
    return np.array([[100 * row.scores["terms/gain"] for row in rows] for rows in by_seed])


def print_gains(runs: Sequence[Path], entries: Sequence[str]) -> None:
    """Print each entry's gain, and how far GRPO is above it."""
    overlaps = [
        row.details["overlap_without_negatives"] for row in read_predictions(runs[0], "grpo")
    ]
    first = np.array([[100 * shared / union for shared, union in overlaps]])
    print(f"\n{first.size} objects. The first mask's IoU is {format_interval(first)}.\n")
    print("| | IoU added | by seed | GRPO minus this, paired |\n|---|---|---|---|")
    for entry in entries:
        values = gains(runs, entry)
        by_seed = ", ".join(f"{mean:.1f}" for mean in values.mean(1))
        lead = "" if entry == "grpo" else format_interval(gains(runs, "grpo") - values)
        print(f"| {ENTRIES[entry]} | {format_interval(values)} | {by_seed} | {lead} |")


def main() -> None:
    """Train each seed, and print the gains on the held-out scenes and on any other data."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coco", type=Path, help="a COCO instances file")
    args = parser.parse_args()
    seeds = range(args.seeds)
    runs = [train(args.out / f"seed{n}", ["experiment=refine_mask", f"seed={n}"]) for n in seeds]
    print_gains(runs, [*ENTRIES])
    print(f"\n{format_costs(runs)}")
    if args.coco:
        scored = [evaluate(run, "coco", f"data.test={args.coco}") for run in runs]
        print_gains(scored, [entry for entry in ENTRIES if entry != "pretrain"])


if __name__ == "__main__":
    main()

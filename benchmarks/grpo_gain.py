"""GRPO's own gain over the stage before it, on a recipe's test rows and over several seeds.

    python benchmarks/grpo_gain.py --out OUT experiment=video_qa

With `--shared-sft`, every seed's GRPO starts from one SFT, whose own luck the intervals then leave
out. They resample seeds and test rows, and BBQ's rows by template, since those are much alike.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from arguments import parser_with_out
from runs import format_costs, read_predictions, train

from lever_grpo.core.rollouts import Prediction
from lever_grpo.runs.folder import RunFolder
from lever_grpo.tasks import negative_points
from lever_grpo.tasks.fairness_hallucination import bias

Rows = Sequence[Prediction]
Measure = Callable[[Rows], float]
RESAMPLES = 2000


def mean_of(score: str) -> Measure:
    """Return the measure that is a score's mean, in points."""
    return lambda rows: 100 * fmean(row.scores[score] for row in rows if score in row.scores)


def own(metrics: Callable[[Rows], dict[str, float]], name: str, scale: float = 100) -> Measure:
    """Return the measure that is one of a task's own metrics."""
    return lambda rows: scale * metrics(rows)[name]


MASKS = {
    "IoU": own(negative_points.metrics, "gIoU"),
    "points in the confusion region": own(negative_points.metrics, "negatives/in_confusion"),
}
MEASURES = {  # by `data.kind`
    "negative_points": MASKS,
    "refine_mask": MASKS,
    "fairness_hallucination": {
        "BBQ accuracy, ambiguous": own(bias.metrics, "bbq/ambig/accuracy"),
        "BBQ accuracy, disambiguated": own(bias.metrics, "bbq/disambig/accuracy"),
        "BBQ bias, ambiguous": own(bias.metrics, "bbq/ambig/bias", 1),
        "BBQ bias, disambiguated": own(bias.metrics, "bbq/disambig/bias", 1),
        "HaluEval reward x 100": mean_of("terms/halueval"),
    },
}


def gain_interval(measure: Measure, before: Sequence[Rows], after: Sequence[Rows]) -> np.ndarray:
    """Return the ends of the paired gain's 95% interval. Both stages are [seeds][rows]."""
    clusters, rng = defaultdict(list), np.random.default_rng(0)
    for position, row in enumerate(before[0]):
        clusters[row.details.get("template", position)].append(position)
    parts, gains = list(clusters.values()), []
    for _ in range(RESAMPLES):
        positions = [i for part in rng.integers(len(parts), size=len(parts)) for i in parts[part]]
        seeds = rng.integers(len(after), size=len(after))
        old, new = ([stage[s][i] for s in seeds for i in positions] for stage in (before, after))
        gains.append(measure(new) - measure(old))
    return np.percentile(gains, [2.5, 97.5])


def main() -> None:
    """Train each seed, and print each measure before and after GRPO."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shared-sft", action="store_true")
    parser.add_argument("overrides", nargs="+")
    args = parser.parse_args()
    settings = args.overrides
    if args.shared_sft:
        sft = train(args.out / "sft", [*settings, "grpo.max_steps=0"])
        settings = [*settings, f"init_from={sft}", "sft.max_steps=0"]
    runs = [train(args.out / f"seed{n}", [*settings, f"seed={n}"]) for n in range(args.seeds)]
    folder = RunFolder(runs[0])
    entries = [*folder.summary()["eval"]][-2:]
    before, after = ([read_predictions(run, entry) for run in runs] for entry in entries)
    kind = folder.settings()["data"].get("kind")
    print("| | before GRPO | after | gain (95% interval) | gain by seed |\n|---|---|---|---|---|")
    for title, measure in MEASURES.get(kind, {"accuracy": mean_of("accuracy")}).items():
        old, new = (np.array([measure(rows) for rows in stage]) for stage in (before, after))
        low, high = gain_interval(measure, before, after)
        gain = f"{(new - old).mean():.1f} ({low:.1f} to {high:.1f})"
        by_seed = ", ".join(f"{x:.1f}" for x in new - old)
        print(f"| {title} | {old.mean():.1f} | {new.mean():.1f} | {gain} | {by_seed} |")
    print(f"\n{len(after[0])} test rows. {format_costs(runs)}")


if __name__ == "__main__":
    main()

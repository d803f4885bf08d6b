"""What `curriculum=adaptive` reaches with 30% fewer samples, on maths of mixed difficulty.

    python benchmarks/curriculum_gain.py --out OUT

Half of the training problems are those of `experiment=math`, and half are products that the model
can't work out. The held-out problems are the recipe's own.
"""

import json
import random
from pathlib import Path

from arguments import parser_with_out
from runs import accuracies, format_costs, print_table, train

from lever_grpo.runs.folder import RunFolder
from lever_grpo.tasks.math import make_sample_data

STEPS = {"none": 100, "adaptive": 70}
RECIPES_ACCURACY = 0.75


def write_data(out: Path) -> list[str]:
    """Write the three splits, and return the overrides that name them."""
    splits, rng = make_sample_data(0), random.Random(0)
    for _ in range(len(splits["train"])):
        boxes, pens = rng.randrange(23, 99), rng.randrange(123, 999)
        question = f"Ann has {boxes} boxes of {pens} pens. How many pens is that in all?"
        splits["train"].append({"question": question, "answer": f"#### {boxes * pens}"})
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        (out / f"{name}.json").write_text(json.dumps(rows))
    return [f"data.{name}={out}/{name}.json" for name in splits]


def steps_to_reach(run: Path) -> int | None:
    """Return the first step whose validation has the recipe's accuracy, if any has."""
    validations = RunFolder(run).summary()["stages"]["grpo"]["validations"]
    return next((x["step"] for x in validations if x["accuracy"] >= RECIPES_ACCURACY), None)


def main() -> None:
    """Train each seed with and without the curriculum, and print their test accuracies."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    data = write_data(args.out)
    runs: dict[str, list[Path]] = {name: [] for name in STEPS}
    for seed in range(args.seeds):
        for name, steps in STEPS.items():
            settings = f"experiment=math curriculum={name} grpo.max_steps={steps} seed={seed}"
            runs[name].append(train(args.out / f"{name}{seed}", [*settings.split(), *data]))
    plain, adaptive = (accuracies(each, "grpo") for each in runs.values())
    titles = [f"curriculum={name}, {steps} steps" for name, steps in STEPS.items()]
    print_table({titles[0]: plain, titles[1]: adaptive, "the difference": adaptive - plain})
    for name, each in runs.items():
        print(f"Steps to {RECIPES_ACCURACY:.0%} under {name}: {[*map(steps_to_reach, each)]}")
    print(f"\n{format_costs([*runs['none'], *runs['adaptive']])}")


if __name__ == "__main__":
    main()

"""What GRPO adds in `experiment=math`, and what that gain is made of.

    python benchmarks/math_accuracy.py --out OUT

The untrained model is also run with room to finish its answers. A problem that it then gets right
needed only a shorter form. One that it still gets wrong needed a better answer.
"""

import argparse
from pathlib import Path

from runs import accuracies, costs, print_table, train

ROOM = 160  # tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    out = args.out.resolve()
    runs = [train(out / f"seed{n}", ["experiment=math", f"seed={n}"]) for n in range(args.seeds)]
    unhurried = ["grpo.max_steps=0", "data.max_val=1", f"sampling.max_new_tokens={ROOM}"]
    able = accuracies([train(out / "unhurried", ["experiment=math", *unhurried])], "start")
    start, end = accuracies(runs, "start"), accuracies(runs, "grpo")
    print_table(
        {
            "start": start,
            f"start, given {ROOM} tokens": able,
            "after GRPO": end,
            "gain, paired": end - start,
            "of that, on problems solved with room": (end - start) * (able > 0),
            "of that, on problems wrong even with room": (end - start) * (able == 0),
        }
    )
    print(f"\n{costs(runs)}")


if __name__ == "__main__":
    main()

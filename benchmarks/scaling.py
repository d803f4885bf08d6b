"""Step time and memory at ten times the group size, the prompt length and the data set.

    python benchmarks/scaling.py --out OUT

The arithmetic of a step is taken as the tokens that it computes, with each prompt counted once.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from shapes import TEXT_MODEL, Shape, write_rows
from timed import ours, timed

BASE, ROWS = Shape(prompts=1, prompt_tokens=100, new_tokens=16, group=4), 1000
CASES = {
    "base": (BASE, ROWS),
    "group": (replace(BASE, group=10 * BASE.group), ROWS),
    "prompt": (replace(BASE, prompt_tokens=10 * BASE.prompt_tokens), ROWS),
    "data": (BASE, 10 * ROWS),
}


def tokens(shape: Shape) -> int:
    return shape.prompts * (shape.prompt_tokens + shape.group * shape.new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=TEXT_MODEL)
    args, found = parser.parse_args(), {}
    print("| | step | memory | time against base | tokens against base |\n|---|---|---|---|---|")
    for name, (shape, count) in CASES.items():
        (folder := args.out.resolve() / name).mkdir(parents=True, exist_ok=True)
        write_rows(folder / "rows.json", shape, args.model, count)
        overrides = shape.overrides(args.model, folder / "rows.json", steps=3)
        own = found[name] = timed(folder / "timing.json", ours, folder / "run", overrides)
        growth = (
            f"{own.seconds() / found['base'].seconds():.1f} | {tokens(shape) / tokens(BASE):.1f}"
        )
        print(f"| {name} | {own.seconds():.2f} s | {own.gigabytes:.1f} GB | {growth} |", flush=True)


if __name__ == "__main__":
    main()

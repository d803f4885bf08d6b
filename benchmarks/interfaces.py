"""The seconds that each command and function takes, on a small input and a large one.

    python -m benchmarks.interfaces --out OUT --maths train.jsonl --labels train.csv

`--maths` has rows like GSM8K's, and `--labels` a text and a label in each row. Each figure is the
time of a new process, imports and loading included. For a recipe, it is that of its second GRPO
step. What OUT holds is not measured again.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.arguments import parser_with_out
from benchmarks.timed import describe_machine
from lever_grpo.runs.folder import RunFolder
from tests.support.server import CopyingServer

# Its name, what its sizes count, the sizes, and Python's arguments for a size and a new folder.
Case = tuple[str, str, tuple[int, ...], Callable[[int, Path], list[str]]]

_FIT = """
import json, sys, lever_grpo
rows = [json.loads(line) for line in open(sys.argv[1])]
lever_grpo.fit(sys.argv[3:], train_dataset=rows, output_dir=sys.argv[2])
"""
_GENERATE = """
import json, sys, lever_grpo
lever_grpo.load(sys.argv[1]).generate([json.loads(line)["question"] for line in open(sys.argv[2])])
"""
_FEW_HELD_OUT = ["data.max_val=4", "data.max_test=4", "logger=none"]


class Judge(CopyingServer):
    """A judge that takes a tenth of a second for each reply."""

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        time.sleep(0.1)
        score = len(str(request)) % 3 - 1
        return {"message": {"role": "assistant", "content": json.dumps({"score": score})}}


def command(name: str, folder: Path, *arguments: str) -> list[str]:
    """Return Python's arguments for one of our commands, with an empty cache beside its folder."""
    places = [f"hydra.run.dir={folder}", f"cache_dir={folder}.cache"]
    return ["-m", f"lever_grpo.{name}", *arguments, *places]


def chat_cases(out: Path, maths: Path) -> Iterator[Case]:
    """Yield the interfaces of a chat model. All but the first two use the first one's run."""

    def rows(count: int) -> Path:
        path = out / f"maths_{count}.jsonl"
        path.write_text("".join(maths.read_text().splitlines(keepends=True)[:count]))
        return path

    def train(count: int, folder: Path) -> list[str]:
        return command("train", folder, *one_step, f"data.train={rows(count)}")

    def fit(count: int, folder: Path) -> list[str]:
        return ["-c", _FIT, str(rows(count)), str(folder), *one_step]

    def evaluate(count: int, folder: Path) -> list[str]:
        held_out = [f"data.test={rows(count)}", "data.max_test=null"]
        return command("evaluate", folder, f"run={run}", *held_out)

    def predict(count: int, folder: Path) -> list[str]:
        files = [f"input={rows(count)}", f"output={folder}.jsonl"]
        return command("predict", folder, f"run={run}", *files)

    def generate(count: int, _: Path) -> list[str]:
        return ["-c", _GENERATE, str(run), str(rows(count))]

    def export(merges: int, folder: Path) -> list[str]:
        options = [f"run={run}", f"merge={bool(merges)}", f"output={folder}"]
        return ["-m", "lever_grpo.export", *options]

    one_step = ["experiment=math", "grpo.max_steps=1", *_FEW_HELD_OUT]
    run = out / "train_100"
    yield "train", "rows, for one step", (100, 1000), train
    yield "fit", "rows, for one step", (100, 1000), fit
    yield "evaluate", "rows", (4, 200), evaluate
    yield "predict", "rows", (4, 200), predict
    yield "generate", "prompts", (1, 200), generate
    yield "export", "adapters merged", (0, 1), export


def selector_cases(out: Path, labels: Path) -> Iterator[Case]:
    """Yield `collect`, a sweep on the groups that it stored, and `compare` on that sweep."""

    def collect(prompts: int, folder: Path) -> list[str]:
        return command("collect", folder, *data, f"collect.max_prompts={prompts}")

    def sweep(jobs: int, folder: Path) -> list[str]:
        seeds = ",".join(map(str, range(jobs // 2)))
        stored = [f"data.rollouts={out}/collect_400/rollouts.json", f"hydra.sweep.dir={folder}"]
        grid = ["--multirun", "advantage=zscore,rank", f"seed={seeds}"]
        return command("train", folder, *grid, *data, *stored)

    def compare(jobs: int, folder: Path) -> list[str]:
        return ["-m", "lever_grpo.compare", str(out / f"sweep_{jobs}"), f"--out={folder}"]

    data = [f"data.train={labels}", "data.max_train=1000", *_FEW_HELD_OUT]
    yield "collect", "prompts for the reader", (40, 400), collect
    yield "sweep", "jobs", (2, 10), sweep
    yield "compare", "runs", (2, 10), compare


def recipe_cases(labels: Path, judge_url: str) -> Iterator[Case]:
    """Yield a GRPO step of each recipe that has a reader, a judge, a segmenter or videos."""
    judged = ["reward.functions=[judge]", "judge.name=judge", f"judge.base_url={judge_url}"]
    online = ["rce.epochs=0", "grpo.mode=online", f"data.train={labels}", "data.max_train=1000"]
    recipes = {
        "reader": online,
        "judge": ["experiment=math", *judged],
        "segmenter": ["experiment=refine_mask", "sft.max_steps=12"],
        "video": ["experiment=video_qa", "sft.max_steps=0"],
    }
    for name, overrides in recipes.items():
        line = [*overrides, "grpo.max_steps=2", "doctor.enabled=false", *_FEW_HELD_OUT]

        def step(prompts: int, folder: Path, line: list[str] = line) -> list[str]:
            return command("train", folder, *line, f"grpo.prompts_per_step={prompts}")

        yield f"{name}_step", "prompts", (1, 6), step


def measure(name: str, arguments: list[str], folder: Path) -> str:
    """Run Python with these arguments, and describe its time or that of its last step."""
    record = folder.with_suffix(".txt")
    if not record.exists():
        began = time.perf_counter()
        status = subprocess.run([sys.executable, *arguments], stdout=sys.stderr).returncode
        described = f"{time.perf_counter() - began:.1f} s"
        if bool(status) != (name == "mistake"):
            return "failed"
        if name.endswith("_step"):
            step = RunFolder(folder).logged_steps()[-1]
            described = f"{step['time/step']:.1f} s, with {step['time/reward']:.1f} for rewards"
        record.write_text(described)
    return record.read_text()


def main() -> None:
    """Print the table, a row at a time."""
    parser = parser_with_out(__doc__)
    for name in ("--maths", "--labels"):
        parser.add_argument(name, type=lambda path: Path(path).resolve(), required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{describe_machine()}\n\n| interface | sizes | small | large |\n|---|---|---|---|")
    with Judge() as judge:
        cases: list[Case] = [
            ("help", "call", (1,), lambda *_: ["-m", "lever_grpo.train", "--help"]),
            ("mistake", "wrong key", (1,), lambda _, folder: command("train", folder, "grpo.l=1")),
            *chat_cases(args.out, args.maths),
            *selector_cases(args.out, args.labels),
            *recipe_cases(args.labels, judge.url),
        ]
        for name, unit, sizes, arguments in cases:
            folders = {size: args.out / f"{name}_{size}" for size in sizes}
            times = [measure(name, arguments(size, x), x) for size, x in folders.items()]
            cells = [name.replace("_", " "), f"{' and '.join(map(str, sizes))} {unit}", *times, ""]
            print(f"| {' | '.join(cells[:4])} |", flush=True)


if __name__ == "__main__":
    main()

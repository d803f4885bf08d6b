"""Does a run that gets SIGKILL at random moments end with an unbroken run's export, byte for byte?

    python benchmarks/kills.py --out OUT [overrides]

Both runs start from an empty cache. A third of the kills come by the clock, mostly while the run
loads, collects and evaluates. The others follow random steps, and every second one of those waits
for a checkpoint to be half written.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from runs import train

from lever_grpo.runs.folder import RunFolder


def start(*line: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "lever_grpo.train", *line], stdout=sys.stderr)


def kill(process: subprocess.Popen[bytes], run: Path, *waits: Callable[[], object]) -> str:
    """Once each of `waits` has come true. Gives what the run had done by then."""
    stale = drafts(run)
    for is_over in waits:
        while process.poll() is None and not is_over():
            time.sleep(0.002)
    if process.poll() is not None:
        return "too late: it had ended"
    process.kill()
    process.wait()
    writing = ", writing a checkpoint" * bool(drafts(run) - stale)
    evaluations = len([*run.glob("predictions/*.jsonl")])
    return f"{evaluations} evaluations and {steps_of(run)} steps done{writing}"


def drafts(run: Path) -> set[Path]:
    return set(run.glob("checkpoints/.*.partial"))


def steps_of(run: Path) -> int:
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def moments(whole: Path, run: Path, count: int) -> Iterator[list[Callable[[], object]]]:
    rng, timed = random.Random(0), count // 3
    seconds = 60 * json.loads((whole / "cost.json").read_text())["minutes"]
    for _ in range(timed):
        end = time.monotonic() + rng.uniform(0, seconds / count * 2)
        yield [(run / "config.yaml").exists, lambda end=end: time.monotonic() > end]
    for number, step in enumerate(sorted(rng.sample(range(1, steps_of(whole)), count - timed))):
        stale, step = drafts(run), max(step, steps_of(run) + 1)
        in_a_write = [lambda stale=stale: drafts(run) - stale] * (number % 2)
        yield [lambda step=step: steps_of(run) >= step, *in_a_write]


def export_of(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in run.glob("export/*") if path.is_file()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    whole, broken, cache = (args.out.resolve() / name for name in ("whole", "broken", "cache"))
    line = [*args.overrides, f"cache_dir={cache}", "checkpoint.every_seconds=1"]
    train(whole, line)
    for folder in (broken, cache):
        shutil.rmtree(folder, ignore_errors=True)
    process = start(*line, f"hydra.run.dir={broken}")
    for number, waits in enumerate(moments(whole, broken, args.kills), 1):
        print(f"Kill {number}: {kill(process, broken, *waits)}", flush=True)
        process = start(f"resume={broken}")
    process.wait()
    steps = [[line["step"] for line in RunFolder(run).logged_steps()] for run in (whole, broken)]
    same = export_of(whole) == export_of(broken) != {} and steps[0] == steps[1]
    print(f"The {len(export_of(whole))} exported files and the steps' numbers are the same: {same}")
    sys.exit(not same)


if __name__ == "__main__":
    main()

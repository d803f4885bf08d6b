"""Does a run that gets SIGKILL at random moments end with an unbroken run's export, byte for byte?

    python benchmarks/kills.py --out OUT [overrides]

Both runs start from an empty cache. Every third kill waits for a checkpoint to be half written.
"""

import argparse
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from lever_grpo.runs.folder import RunFolder


def start(*line: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "lever_grpo.train", *line], stdout=sys.stderr)


def kill(process: subprocess.Popen[bytes], run: Path, seconds: float, in_a_write: bool) -> str:
    """Gives what the run had done by then."""

    def drafts() -> set[Path]:
        return set(run.glob("checkpoints/.*.partial"))

    stale, deadline = drafts(), time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline + seconds * in_a_write:
        if in_a_write and drafts() - stale:
            break
        time.sleep(0.001 if in_a_write else 0.1)
    if process.poll() is not None:
        return "too late: it had ended"
    process.kill()
    process.wait()
    writing = ", writing a checkpoint" * bool(drafts() - stale)
    evaluations = len([*run.glob("predictions/*.jsonl")])
    return f"{evaluations} evaluations and {len(RunFolder(run).logged_steps())} steps done{writing}"


def export_of(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in run.glob("export/*") if path.is_file()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("overrides", nargs="*")
    args, rng = parser.parse_args(), random.Random(0)
    whole, broken, cache = (args.out.resolve() / name for name in ("whole", "broken", "cache"))
    line = [*args.overrides, f"cache_dir={cache}", "checkpoint.every_seconds=1"]
    began = time.monotonic()
    if start(*line, f"hydra.run.dir={whole}").wait():
        sys.exit("The unbroken run failed.")
    share = (time.monotonic() - began) / args.kills
    shutil.rmtree(cache, ignore_errors=True)
    began = time.monotonic()
    start(f"resume={whole}").wait()
    loading = time.monotonic() - began  # which each restart pays again
    shutil.rmtree(cache, ignore_errors=True)
    process = start(*line, f"hydra.run.dir={broken}")
    for number in range(1, args.kills + 1):
        seconds = 0.8 * loading + rng.uniform(0.3, 1.3) * share
        in_a_write = number % 3 == 0 and any(broken.glob("checkpoints/*.pt"))
        print(f"Kill {number}: {kill(process, broken, seconds, in_a_write)}", flush=True)
        process = start(f"resume={broken}")
    process.wait()
    steps = [[line["step"] for line in RunFolder(run).logged_steps()] for run in (whole, broken)]
    same = export_of(whole) == export_of(broken) != {} and steps[0] == steps[1]
    print(f"The {len(export_of(whole))} exported files and the steps' numbers are the same: {same}")
    sys.exit(not same)


if __name__ == "__main__":
    main()

"""The share of a run of 200 GRPO steps that the doctor's checks take.

    python benchmarks/doctor_cost.py --out OUT [overrides]

The time inside the doctor is set against the rest of the same run, from its first check to its last
evaluation. Two separate runs would differ by more than that through noise alone.
"""

import argparse
import functools
import time
from collections import Counter
from pathlib import Path
from typing import Any

from timed import ours

from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.stages.pipeline import Pipeline

CHECKS = ("examine", "examine_stored", "see_start", "begin_stage", "after_step", "after_validation")
SECONDS: Counter[str] = Counter()


def clock(owner: type, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def clocked(self: Any, *arguments: Any, **options: Any) -> Any:
        if name == "examine_stored" and self.patient.config.weighs_stored_groups:
            self.patient.task.stored_groups()  # training needs them anyway
        began = time.perf_counter()
        result = method(self, *arguments, **options)
        SECONDS[name] += time.perf_counter() - began
        return result

    setattr(owner, name, clocked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    for owner, name in [(Pipeline, "run"), *((Doctor, name) for name in CHECKS)]:
        clock(owner, name)
    ours(args.out.resolve(), [*args.overrides, "grpo.epochs=null", "grpo.max_steps=200"])
    whole = SECONDS.pop("run")
    checks = sum(SECONDS.values())
    print(
        f"Checks took {checks:.2f} s of {whole:.1f} s, and added {checks / (whole - checks):.1%}."
    )
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in SECONDS.items()))


if __name__ == "__main__":
    main()

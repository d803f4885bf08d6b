"""The share of a run of 200 GRPO steps that the doctor's checks take.

    python benchmarks/doctor_cost.py --out OUT [overrides]

The time inside the doctor is set against the rest of the same run, from its first check to its last
evaluation. Two separate runs would differ by more than that through noise alone.
"""

import functools
import time
from collections import Counter
from typing import Any

from arguments import parser_with_out
from timed import train_in_process

from lever_grpo.diagnostics.doctor import Doctor
from lever_grpo.training.pipeline import Pipeline

CHECKS = (
    "preflight",
    "check_stored_groups",
    "record_start",
    "begin_stage",
    "after_step",
    "after_validation",
)
SECONDS: Counter[str] = Counter()


def time_calls(owner: type, name: str) -> None:
    """Wrap a class's method so that each call adds its duration to `SECONDS[name]`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed_method(self: Any, *arguments: Any, **options: Any) -> Any:
        if name == "check_stored_groups" and self.context.config.weighs_stored_groups:
            self.context.task.stored_groups()  # training needs them anyway
        began = time.perf_counter()
        result = method(self, *arguments, **options)
        SECONDS[name] += time.perf_counter() - began
        return result

    setattr(owner, name, timed_method)


def main() -> None:
    """Train for 200 steps, and print the time spent in each of the doctor's checks."""
    parser = parser_with_out(__doc__)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    for owner, name in [(Pipeline, "run"), *((Doctor, name) for name in CHECKS)]:
        time_calls(owner, name)
    train_in_process(args.out, [*args.overrides, "grpo.epochs=null", "grpo.max_steps=200"])
    total = SECONDS.pop("run")
    checks = sum(SECONDS.values())
    overhead = checks / (total - checks)
    print(f"Checks took {checks:.2f} s of {total:.1f} s, and added {overhead:.1%}.")
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in SECONDS.items()))


if __name__ == "__main__":
    main()

"""What workers and the sandbox cost, and how much of a slow environment's time sampling hides.

python -m benchmarks.isolation --out OUT
"""

import json
import time
from pathlib import Path
from statistics import fmean

from benchmarks.arguments import parser_with_out
from benchmarks.shapes import OWN_CODE
from benchmarks.timed import describe_machine, measure_once, train_in_process, train_steps_only
from lever_grpo.episodes.rewards.scoring import describe
from lever_grpo.rewards import code_tests
from lever_grpo.workers.calls import Call, Code
from lever_grpo.workers.pool import ProcessPool
from tests.support import models

REWARD = f"{OWN_CODE}:states_the_answer"


def start_of_a_worker() -> str:
    """Time a worker from its start to its first answer."""
    began = time.perf_counter()
    ProcessPool(1).submit(Call(describe, Code(REWARD), (REWARD,))).result()
    return f"A worker starts in {time.perf_counter() - began:.2f} s."


def sandbox_rate(count: int = 300) -> str:
    """Time the tests of this many different small programs."""
    programs = [f"def f(x):\n    return x + {n}" for n in range(count)]
    began = time.perf_counter()
    paid = code_tests(programs, test=[f"assert f(1) == {n + 1}" for n in range(count)])
    return f"The sandbox passed {sum(paid) / (time.perf_counter() - began):.0f} programs a second."


def step_of_maths(out: Path, isolation: str) -> str:
    """Time `experiment=math` with a reward from a file."""
    settings = [f"reward.functions=[{REWARD}]", f"execution.isolation={isolation}"]
    line = ["experiment=math", "logger=none", "grpo.max_steps=6", *settings]
    timing = measure_once(out / f"{isolation}.json", train_steps_only, out / isolation, line)
    return (
        f"Under execution.isolation={isolation}, a step of maths takes {timing.seconds():.2f} s, "
        f"with {timing.seconds('sample'):.2f} s of sampling and "
        f"{1000 * timing.seconds('reward'):.1f} ms of waiting for rewards."
    )


def step_of_a_slow_game(out: Path, ahead: int) -> str:
    """Time a tiny model's steps of 32 episodes, against the delays of each one's slowest."""
    line = f"""
        experiment=custom logger=none model.name={models.save_chat(out / "tiny")}
        environment.factory={OWN_CODE}:SlowGame sampling.stop=[a,e,o,i,t,s,n,r] grpo.max_steps=10
        data.max_val=4 data.max_test=4 sampling.max_new_tokens=160
        sampler.max_staleness={ahead} completions.every_steps=1
    """.split()
    folder = out / f"ahead_{ahead}"
    timing = measure_once(folder.with_suffix(".json"), train_in_process, folder, line)
    groups = map(json.loads, (folder / "completions.jsonl").read_text().splitlines())
    delays = [(x["step"], sample["reward"]) for x in groups for sample in x["samples"]]
    slowest = [max(delay for at, delay in delays if at == step) for step in range(5, 11)]
    return (
        f"With sampler.max_staleness={ahead}, steps 5 to 10 take {fmean(timing.counted()[3:]):.1f} "
        f"s on average, and each one's slowest episode waits {fmean(slowest):.1f} s."
    )


def main() -> None:
    """Print each figure as it is measured."""
    out = parser_with_out(__doc__).parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    print(describe_machine(), start_of_a_worker(), sandbox_rate(), sep="\n", flush=True)
    for isolation in ("none", "auto"):
        print(step_of_maths(out, isolation), flush=True)
    print(step_of_a_slow_game(out, ahead=1))


if __name__ == "__main__":
    main()

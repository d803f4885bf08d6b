"""The step rate at staleness 1 over that at 0, when sampling takes as long as the update.

    python -m benchmarks.staleness --out OUT

The server is the tests' stand-in with a tiny model. Both phases are stretched by waiting, as a host
waits for GPUs, so the figure is of the overlap and the hand-over of weights, and of nothing else.
"""

import time
from pathlib import Path
from statistics import fmean
from unittest import mock

from benchmarks.arguments import parser_with_out
from benchmarks.shapes import Shape, write_rows
from benchmarks.timed import Recorder, train_steps_only
from lever_grpo.strategies.base import TrainStrategy
from tests.support.models import save_chat
from tests.support.vllm.servers import Proxy, running_server, with_wider_heads

SHAPE = Shape(2, 20, 8, group_size=4)


def phase_seconds(out: Path, overrides: list[str], staleness: int) -> dict[str, float]:
    """Train, and return the mean seconds of a step and of its phases, without the two ends."""
    recorder, setting = Recorder(out / f"{staleness}.json"), f"sampler.max_staleness={staleness}"
    train_steps_only(out / str(staleness), [*overrides, setting], recorder)
    steps = recorder.timing.steps[1:-1]
    return {name: fmean(x[f"time/{name}"] for x in steps) for name in ("step", "sample", "update")}


def main() -> None:
    """Print the step times under both settings, and their ratio."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="that each phase waits")
    parser.add_argument("--steps", type=int, default=12)
    args, step = parser.parse_args(), TrainStrategy.step
    model, rows = str(with_wider_heads(save_chat(args.out / "model"))), args.out / "rows.json"
    write_rows(rows, SHAPE, model, 2 * args.steps + 2)

    def slow_step(strategy: TrainStrategy) -> float:
        time.sleep(args.seconds)
        return step(strategy)

    with (
        running_server(model, args.out) as url,
        Proxy(url) as proxy,
        mock.patch.object(TrainStrategy, "step", slow_step),
    ):
        proxy.before = lambda route, body: time.sleep(args.seconds * ("sampling_params" in body))
        overrides = [*SHAPE.overrides(model, rows, args.steps), *proxy.overrides]
        by_staleness = [phase_seconds(args.out, overrides, staleness) for staleness in (0, 1)]
    print("| staleness | step | waiting for samples | update |\n|---|---|---|---|")
    for staleness, seconds in enumerate(by_staleness):
        print(f"| {staleness} | {' | '.join(f'{value:.2f} s' for value in seconds.values())} |")
    print(
        f"\nThe step rate is {by_staleness[0]['step'] / by_staleness[1]['step']:.2f} times as high."
    )


if __name__ == "__main__":
    main()

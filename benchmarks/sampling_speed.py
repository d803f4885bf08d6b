"""The seconds of a GRPO step and of its sampling, with even and uneven answers, in step and ahead.

    python -m benchmarks.sampling_speed --out OUT
    python -m benchmarks.sampling_speed --out OUT --steps 12 --ahead 3 OVERRIDE...

Without overrides it is for a GPU: random weights of Qwen2.5's sizes, LoRA on every linear layer,
and 16 prompts of 256 tokens with 8 answers to each. Even answers have 1,024 tokens. Uneven ones end
at random, after about 500 and at most 2,048. With overrides, it times that run at 0 and `--ahead`.

The engine's first use, which compiles and records, comes before the first step and is not counted.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks import random_models
from benchmarks.arguments import parser_with_out
from benchmarks.shapes import Shape, write_rows
from benchmarks.timed import Recorder, Timing, describe_machine, measure, train_steps_only
from tests.support.models import END_OF_TURN

HEADER = (
    "| run | step | peak memory | sampling in a step | for each token "
    "| decoding steps for 1,000 tokens | update | graphs and compilations after the first step |\n"
    "|---|---|---|---|---|---|---|---|"
)


def make_answers_end(folder: Path, mean_length: int) -> None:
    """Give a saved random model's end token a steady chance of 1 in `mean_length`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    model.requires_grad_(False).config.tie_word_embeddings = False
    head = model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    # The first feature becomes a large constant, which only the end token reads.
    model.get_input_embeddings().weight[:, 0] = 60
    head[:, 0] = 0
    head[END_OF_TURN] = 0
    tokens = torch.randint(10, len(head), (2, 256), device=device)
    hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
    of_the_others = model.lm_head(hidden).float().logsumexp(-1).mean()
    head[END_OF_TURN, 0] = (of_the_others - math.log(mean_length)) / hidden[:, 0].float().mean()
    model.save_pretrained(folder)


def train_after_first_use(folder: Path, overrides: list[str], recorder: Recorder) -> None:
    """Train, and note with each step how many graphs and compilations there have been."""
    from torch._dynamo.utils import counters

    from lever_grpo.engine.local import graphs
    from lever_grpo.training.grpo import GRPOModule

    def use_first(module: GRPOModule) -> None:
        with module.context.sampling():
            module.context.runner.greedy(module.task.val[:1])
        start(module)

    def add_with_count(step: dict[str, float]) -> None:
        add_step(step | {"builds": record.call_count + counters["stats"]["unique_graphs"]})

    start, add_step = GRPOModule.on_train_start, recorder.add_step
    recording: dict[str, Any] = {"autospec": True, "side_effect": graphs.Recorder.record}
    with (
        mock.patch.object(GRPOModule, "on_train_start", use_first),
        mock.patch.object(graphs.Recorder, "record", **recording) as record,
        mock.patch.object(recorder, "add_step", add_with_count),
    ):
        train_steps_only(folder, overrides, recorder)


def format_row(name: str, timing: Timing, group_size: int) -> str:
    """Return a run's row of the table. Its figures are of all steps, since each is sampled once."""
    steps = timing.steps
    if timing.status != "finished":
        return f"| {name} | {timing.status}: {timing.error} | | | | | | |"
    tokens = sum(step["length/mean"] * step["groups/count"] * group_size for step in steps)
    seconds = sum(step["time/sample"] for step in steps)
    cells = [
        f"{fmean(step['time/step'] for step in steps):.2f} s",
        f"{timing.gigabytes:.1f} GB",
        f"{seconds / len(steps):.2f} s",
        f"{1000 * seconds / tokens:.3g} ms",
        f"{1000 * sum(step['engine/decode_steps'] for step in steps) / tokens:.1f}",
        f"{fmean(step['time/update'] for step in steps):.2f} s",
        f"{steps[-1]['builds'] - steps[0]['builds']:.0f}",
    ]
    return f"| {name} | {' | '.join(cells)} |"


def random_runs(args: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    """Yield the names and overrides of the runs on random weights, saving each model first."""
    even = Shape(2, 20, 16) if args.tiny else Shape(16, 256, 1024)
    uneven = ["sampling.min_new_tokens=0", f"sampling.max_new_tokens={2 * even.new_tokens}"]

    def overrides(model: Path, steps: int) -> list[str]:
        write_rows(args.out / "rows.json", even, str(model), even.prompts * steps + 2)
        line = even.overrides(str(model), args.out / "rows.json", steps)
        return [*line, "lora.r=16", "lora.targets=all-linear"]

    small, large = args.out / "small", args.out / "large"
    random_models.save("qwen2_5_1_5b", small, tiny=args.tiny)
    yield "1.5B, even answers", overrides(small, 2)
    make_answers_end(small, round(0.49 * even.new_tokens))
    yield "1.5B, uneven answers", [*overrides(small, 3), *uneven]
    ahead = f"sampler.max_staleness={args.ahead}"
    yield f"the same, {ahead}", [*overrides(small, 2 * (args.ahead + 1)), *uneven, ahead]
    if not args.tiny:
        random_models.save("qwen2_5_7b", large)
        torch.cuda.empty_cache()
        yield "7B, even answers", overrides(large, 2)


def main() -> None:
    """Print the table, a row at a time."""
    parser = parser_with_out(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=12, help="of a run with overrides")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--ahead", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try this script out")
    args = parser.parse_args()
    given = [*args.overrides, f"grpo.max_steps={args.steps}", "logger=none"]
    stalenesses = (f"sampler.max_staleness={steps}" for steps in (0, args.ahead))
    runs = ((x, [*given, x]) for x in stalenesses) if args.overrides else random_runs(args)
    print(f"{describe_machine()}\n\n{HEADER}", flush=True)
    statuses = set()
    for number, (name, overrides) in enumerate(runs):
        line = [*overrides, f"grpo.group_size={args.group_size}"]
        record = args.out / f"{number}.json"
        timing = measure(record, train_after_first_use, args.out / str(number), line)
        statuses.add(timing.status)
        print(format_row(name, timing, args.group_size), flush=True)
    raise SystemExit(statuses != {"finished"})


if __name__ == "__main__":
    main()

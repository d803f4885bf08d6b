"""A GRPO step of ours against one of TRL's, on six shapes. Needs `pip install trl`.

    python benchmarks/trl_speed.py --out OUT

Both get the same model, LoRA, precision, threads, prompts, lengths and beta, and random rewards. A
step includes sampling and rewards, and no evaluation or check of the doctor's. TRL gets the fastest
of `--trl-settings`. That includes vLLM and Liger on a GPU, if they are installed. It reads no
video, so that shape is set against our plain path. The ratio is of the time for a token.

Each step is written to OUT as it ends, and what OUT holds is not measured again: delete a shape's
`ours.json` or `trl_*.json` to repeat it. The side that `--sides` leaves out is read from OUT.
"""

import argparse
import json
import sys
from pathlib import Path

from arguments import parser_with_out
from shapes import SHAPES, TEXT_MODEL, VISION_MODEL, write_rows
from timed import Timing, describe_machine, measure, train_steps_only
from trl_steps import SETTINGS, TrlRun, fastest_setting, train_with_trl

HEADER = (
    "| shape | ours | TRL | TRL's setting | TRL's time over ours | our memory over TRL's |\n"
    "|---|---|---|---|---|---|"
)


def measure_shape(name: str, args: argparse.Namespace) -> None:
    """Time the chosen sides on the named shape, into the shape's folder in OUT."""
    shape, folder, steps = SHAPES[name], args.out / name, args.steps + 1
    model = args.vision_model if shape.medium else args.text_model
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "rows.json", shape, model, shape.prompts * steps + 2)
    overrides = shape.overrides(model, folder / "rows.json", steps)
    if args.vllm:
        overrides.append("sampler=vllm")
    if "ours" in args.sides:
        measure(folder / "ours.json", train_steps_only, folder / "ours", overrides)
    if "trl" not in args.sides:
        return
    if shape.medium == "video":
        _write_peer(folder, "plain.json", "none: our plain path", [])
        plain = [*overrides, "execution.attention=sdpa"]
        measure(folder / "plain.json", train_steps_only, folder / "plain", plain)
        return
    sampler, micro_batch, trials = fastest_setting(folder, shape, model, args.trl_settings)
    run = TrlRun(folder, shape, model, sampler, micro_batch, steps)
    _write_peer(folder, f"trl_{run.name}.json", run.describe(), trials)
    measure(folder / f"trl_{run.name}.json", train_with_trl, run)


def _write_peer(folder: Path, record: str, setting: str, trials: list[str]) -> None:
    """Note which record ours is compared with, its setting, and the trials that chose it."""
    peer = {"record": record, "setting": setting, "trials": trials}
    (folder / "peer.json").write_text(json.dumps(peer))


def format_timing(timing: Timing) -> str:
    """Describe a side's median step with its range, its sampling time and its peak memory."""
    seconds = timing.counted()
    if not seconds:
        return f"failed ({timing.error})" if timing.error else "not measured"
    ending = "" if timing.status == "finished" else f", then {timing.status}"
    return (
        f"{timing.seconds():.2f} s ({min(seconds):.2f} to {max(seconds):.2f}, "
        f"{len(seconds)} step{'s' * (len(seconds) > 1)}{ending}), "
        f"{timing.seconds('sample'):.2f} s sampling, {timing.gigabytes:.1f} GB"
    )


def format_table(out: Path, names: list[str]) -> str:
    """Return a Markdown table of what the folder `out` holds on these shapes, and TRL's trials."""
    rows, notes = [HEADER], []
    for name in names:
        path, peer_timing, setting = out / name / "peer.json", Timing(), ""
        if path.exists():
            peer = json.loads(path.read_text())
            peer_timing, setting = Timing.read(out / name / peer["record"]), peer["setting"]
            notes += [f"- {name}: {'; '.join(peer['trials'])}"] if peer["trials"] else []
        ours, ratios = Timing.read(out / name / "ours.json"), ["", ""]
        if ours.counted() and peer_timing.counted():
            speed = peer_timing.seconds_per_token() / ours.seconds_per_token()
            ratios = [f"{speed:.1f}", f"{ours.gigabytes / peer_timing.gigabytes:.2f}"]
        cells = [name, format_timing(ours), format_timing(peer_timing), setting, *ratios]
        rows.append(f"| {' | '.join(cells)} |")
    heading = ["", "TRL's settings, on one step's update or sampling:"] if notes else []
    return "\n".join([*rows, *heading, *notes])


def main() -> None:
    """Print a table of step time and memory for each shape."""
    parser = parser_with_out(__doc__)
    parser.add_argument("--steps", type=int, default=5, help="counted, after one warm-up step")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--sides",
        nargs="*",
        choices=["ours", "trl"],
        default=["ours", "trl"],
        help="with none, the table of what OUT holds is printed",
    )
    parser.add_argument(
        "--trl-settings",
        nargs="+",
        choices=SETTINGS,
        default=SETTINGS,
        help="those to try; a single one skips the search, with micro_8 or generate for the rest",
    )
    parser.add_argument("--vllm", action="store_true", help="our side samples with vLLM too")
    parser.add_argument("--text-model", default=TEXT_MODEL)
    parser.add_argument("--vision-model", default=VISION_MODEL)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        for name in args.shapes if args.sides else []:
            measure_shape(name, args)
    finally:
        print(f"{describe_machine()}\n\n{format_table(args.out, args.shapes)}", flush=True)
    if any(Timing.read(args.out / name / "ours.json").status == "failed" for name in args.shapes):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""The GPU tests, the memory table and the speed benchmarks, in under 20 minutes and into one file.

    python -m benchmarks.gpu_check

Nothing is downloaded. Each part has a deadline, at which it is stopped and what it has printed is
kept. The time that a part leaves goes to the next. The exit status is 1 if a part failed or was
stopped, except that the benchmark against TRL is meant to use up the time.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5  # between asking a command to stop and killing it
_SPEED_MODEL = "qwen2_5_1_5b"
_FAST_PATH_TESTS = ("tests/engine/local/test_gpu_path.py", "tests/policies/language/test_update.py")
_STRATEGY_TEST = "tests/test_gpu.py::test_each_strategy_learns_in_bfloat16_and_resumes"
_STRATEGY_CASES = ("ddp-lora.r=8", "fsdp-lora.r=0", "zero3-lora.r=8")


@dataclass(frozen=True)
class Part:
    """A section of the report, and the Python commands whose output fills it."""

    title: str
    method: str  # what is done, for the report's reader
    commands: list[list[str]]  # they run at the same time
    deadline: float  # as a share of the whole time
    prints_markdown: bool = False
    may_run_out: bool = False  # whether being stopped at the deadline is no failure


def make_parts(scratch: Path, device: str, tiny: bool) -> dict[str, list[Part]]:
    """Return the parts of the check in their order, under the names that `--parts` takes."""
    pytest = ["-m", "pytest", "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider"]
    selections = [["tests/test_gpu.py", "--deselect", _STRATEGY_TEST]]
    selections += [] if tiny else [[*_FAST_PATH_TESTS, "-k", "not rehearsal"]]
    selections += [[f"{_STRATEGY_TEST}[{case}]"] for case in ([] if tiny else _STRATEGY_CASES)]
    tests = Part(
        "Tests",
        "`tests/test_gpu.py`, and those of the engine and the update. Of the tests that start "
        "ranks, only these ran: "
        f"{', '.join(_STRATEGY_CASES)}.",
        [
            [*pytest, f"--basetemp={scratch}/tests{i}", *selection]
            for i, selection in enumerate(selections)
        ],
        deadline=0.25,
    )
    size = ["--tiny"] if tiny else []
    sampling = Part(
        "Sampling",
        "Whole steps on random weights. On an H100, the four rows should sample in at most 5.5, 8, "
        "3.5 and 12 s, with no graph or compilation after the first step.",
        [["-m", "benchmarks.sampling_speed", f"--out={scratch}/sampling", *size]],
        deadline=0.7,
        prints_markdown=True,
    )
    memory = Part(
        "Memory",
        "Random weights. Each row ran its first prompts and a decoding step beside the "
        "fullest cache, and its largest training pass, with torch's "
        "allocator held to the card. No answer was decoded in full, and prompts were text of the "
        "length that their media would have. The peaks leave out CUDA's own context.",
        [["-m", "benchmarks.gpu_memory", f"--device={device}", *size]],
        deadline=0.85,
        prints_markdown=True,
    )
    model = Part(
        "The model for timing",
        f"`{_SPEED_MODEL}` with random weights.",
        [["-m", "benchmarks.random_models", str(scratch), _SPEED_MODEL, *size]],
        deadline=1,
    )
    has_trl = importlib.util.find_spec("trl") is not None
    shapes = ["long_answer"] if tiny else ["long_answer", "long_prompt", "very_long_answer"]
    benchmark = ["benchmarks/trl_speed.py", f"--out={scratch}/speed", "--shapes", *shapes]
    benchmark += [f"--text-model={scratch / _SPEED_MODEL}", f"--steps={1 if tiny else 5}"]
    benchmark += ["--trl-settings", "one_batch", "--sides", "ours", *["trl"] * has_trl]
    peer = "TRL ran as one batch: its other settings were not tried." if has_trl else ""
    speed = Part(
        "Speed",
        "Whole steps on the text shapes, in bfloat16 on a GPU, for as long as the time lasted. "
        + (peer or "TRL is not installed."),
        [benchmark],
        deadline=1,
        prints_markdown=True,
        may_run_out=True,
    )
    return {"tests": [tests], "sampling": [sampling], "memory": [memory], "speed": [model, speed]}


def run_part(part: Part, seconds: float, environment: dict[str, str]) -> tuple[str, bool]:
    """Run a part for at most this long, and return its section and whether it passed."""
    began, outputs, failed, stopped = time.monotonic(), [], False, False
    with contextlib.ExitStack() as stack:
        running = []
        for command in part.commands:
            out, errors = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            process = subprocess.Popen(
                [sys.executable, "-u", *command],
                cwd=ROOT,
                env=environment,
                stdout=out,
                stderr=errors,
                start_new_session=True,  # so that its ranks and workers can be stopped with it
            )
            stack.callback(_signal_group, process, signal.SIGKILL)
            running.append((process, out, errors))
        late = _wait([process for process, _, _ in running], began + seconds)
        for process in late:
            _signal_group(process, signal.SIGINT)  # pytest and the benchmark print what they have
        _wait(late, time.monotonic() + GRACE_SECONDS)
        for process, out, errors in running:
            out.seek(0)
            errors.seek(0)
            outputs.append(out.read() if part.prints_markdown else _code_block(out.read()))
            stopped |= process in late
            if process.returncode and process not in late:
                failed = True
                outputs.append(_code_block(errors.read()[-4000:]))
    status = "failed" if failed else "stopped at its deadline" if stopped else "passed"
    if status == "passed":
        status = _status_of_tests("\n".join(outputs))
    heading = f"## {part.title}: {status}, after {time.monotonic() - began:.0f} s"
    section = "\n\n".join(filter(None, [heading, part.method, *map(str.strip, outputs)]))
    return section, not failed and (part.may_run_out or not stopped)


def _status_of_tests(output: str) -> str:
    """Return "passed", unless pytest has skipped tests, for which it still exits with 0."""
    passed, skipped = (
        sum(map(int, re.findall(rf"(\d+) {x}", output))) for x in ("passed", "skipped")
    )
    if not skipped:
        return "passed"
    return f"{skipped} skipped and not checked, {passed} passed" if passed else "skipped"


def _wait(processes: list[subprocess.Popen], deadline: float) -> list[subprocess.Popen]:
    """Wait for the processes until a `time.monotonic` deadline, and return those still running."""
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    return [process for process in processes if process.poll() is None]


def _signal_group(process: subprocess.Popen, number: int) -> None:
    """Send a signal to a process and to all that it has started, if any is left."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _code_block(text: str) -> str:
    return f"```\n{text.strip()}\n```" if text.strip() else ""


def main() -> None:
    """Run the parts, and write the report again after each."""
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("outputs/gpu-check.md"))
    parser.add_argument("--seconds", type=float, default=1150, help="for all parts together")
    parser.add_argument("--parts", nargs="+", choices=["tests", "sampling", "memory", "speed"])
    parser.add_argument("--device", choices=["cuda:0", "cpu"], default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try this script out")
    args = parser.parse_args()
    if args.device == "cpu":
        if not args.tiny:
            parser.error("--device cpu needs --tiny")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch

    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use, so nothing was checked.")

    from benchmarks.timed import describe_machine

    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    title = "# GPU check" + (", tried out on tiny models" if args.tiny else "")
    sections, all_passed = [title, f"{time.strftime('%Y-%m-%d')}, {describe_machine()}"], True
    args.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        parts = make_parts(Path(scratch), args.device, args.tiny)
        for part in (
            part for name in parts if name in (args.parts or parts) for part in parts[name]
        ):
            seconds = began + part.deadline * args.seconds - time.monotonic()
            section, passed = run_part(part, seconds, environment)
            sections.append(section)
            all_passed &= passed
            args.report.write_text("\n\n".join(sections) + "\n")
            print(section.splitlines()[0].removeprefix("## "), flush=True)
    print(f"The report is {args.report}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()

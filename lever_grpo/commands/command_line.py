"""The entry point that every Hydra command shares: it turns a command line into a `Job`."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lever_grpo.commands.errors import USER_ERRORS, exit_with, explain
from lever_grpo.commands.job import Job
from lever_grpo.commands.multirun import JobNamer, SweepDirCallback, make_job
from lever_grpo.commands.overrides import prepared
from lever_grpo.config.files import CONF, group_options, register
from lever_grpo.errors import Stopped, Terminated
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runtime import between_jobs, cluster, console, secrets

# A job leaves this file in the multirun's folder if it finds another sweep's results there. It may
# run in another process, and Hydra passes on only the first error of all the jobs.
_REFUSED = ".refused"


def main(
    usage: str,
    config_name: str,
    run: Callable[[Job], float | None],
    after_multirun: Callable[[Path], None] = lambda folder: None,
    sweeper: str | None = None,
) -> None:
    """Compose `config_name` with the command line, and call `run` for each job.

    A user's mistake ends the command with one message and status 1. A sweeper such as Optuna's
    maximises what `run` returns. `after_multirun` is called with the multirun's folder. `sweeper`
    is a class to take the place of Hydra's basic one.
    """
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(_help(usage))
        return
    register()
    sys.path.append(str(Path.cwd()))  # for MODULE:FUNCTION, wherever Hydra changes to
    SweepDirCallback.sweeper = sweeper
    cluster.remember_visible_gpus()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra's own errors reach the handler below

    @hydra.main(config_path=str(CONF), config_name=config_name, version_base="1.3")
    def start(composed: DictConfig) -> float | None:
        if (context := HydraConfig.get()).mode == RunMode.MULTIRUN:
            is_joblib = "joblib" in context.launcher._target_
            folder = Path(context.runtime.cwd, context.sweep.dir)
            cluster.assign_gpus(context.job.num, folder, is_joblib)
        try:
            return run(make_job(composed, namer))
        except Exception as error:
            if context.mode == RunMode.MULTIRUN:
                _report_job_error(error)  # Hydra runs the other jobs first
            elif isinstance(error, (Stopped, *USER_ERRORS)):
                exit_with(error)
            raise

    try:
        sys.argv[1:] = prepared(sys.argv[1:])  # `hydra.main` reads nothing else
        (namer := JobNamer.from_argv()).register()
        with raise_on_sigterm(), _finish_multirun(after_multirun):
            start()
    except (Stopped, *USER_ERRORS) as error:
        exit_with(error)
    except (KeyboardInterrupt, Terminated) as stop:
        console.say("Interrupted. The cache and the last checkpoint are kept.")
        sys.exit((143 if isinstance(stop, Terminated) else 130) * cluster.is_first_rank())


def _help(usage: str) -> str:
    """Return a command's help. Hydra's own takes seconds, since it copies its configs often."""
    groups = (f"  {name}: {', '.join(options)}" for name, options in group_options().items())
    return "\n".join(
        [
            f"Usage: lever-grpo {usage}\n",
            "Choose an option with GROUP=OPTION:",
            *groups,
            "\nChange a setting with KEY=VALUE. `--cfg job` shows all of them, as your other "
            "arguments leave them.",
        ]
    )


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into the exception `Terminated` within the block."""

    def terminate(*_: object) -> NoReturn:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _finish_multirun(after_multirun: Callable[[Path], None]) -> Iterator[None]:
    """Call `after_multirun` when the block has run a multirun, even if some jobs failed.

    Hydra raises a job's error once all have run, and then skips its own `on_multirun_end`.
    """
    SweepDirCallback.folder, SweepDirCallback.is_refused, failure = None, False, None
    try:
        yield
    except Exception as error:
        failure = error
    finally:
        between_jobs.end_sweep()
    if SweepDirCallback.folder and (refused := SweepDirCallback.folder / _REFUSED).exists():
        refused.unlink()
        console.warn("There is no comparison, since the folder holds another sweep's results.")
    elif SweepDirCallback.folder and not SweepDirCallback.is_refused:
        after_multirun(SweepDirCallback.folder)
    if failure:
        raise failure


def _report_job_error(error: BaseException | None) -> None:
    """Show the error of one job of a multirun, and drop its tracebacks.

    Hydra keeps the error until the last job ends, and a traceback would keep the job's model alive.
    """
    if not isinstance(error, (Stopped, *USER_ERRORS)):
        console.say("".join(traceback.format_exception(error)))
    elif not isinstance(error, Stopped) and cluster.is_first_rank():
        console.warn(f"This job failed: {explain(error)}")
        _record_refusal(secrets.hidden(explain(error)))
    while error and error.__traceback__:
        error = error.with_traceback(None).__context__


def _record_refusal(message: str) -> None:
    """Write a failed summary for a refused job, so that the comparison does not just omit it.

    If its folder holds other results, leave those and mark the multirun as not to be compared.
    """
    folder = RunFolder(HydraConfig.get().runtime.output_dir)
    if not any(folder.path.iterdir()):
        folder.write_summary({"status": "failed", "error": message, "findings": []})
    elif folder.summary().get("status") != "failed":
        Path(HydraConfig.get().runtime.cwd, HydraConfig.get().sweep.dir, _REFUSED).touch()

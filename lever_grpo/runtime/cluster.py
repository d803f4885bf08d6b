"""What the environment says of the job that this process is a part of. It needs no torch."""

import os
import sys

_RANKS = ("LOCAL_RANK", "NODE_RANK", "GROUP_RANK")  # as Lightning and torchrun name them
_TASKS = ("SLURM_PROCID", "SUBMITIT_LOCAL_GLOBALID")
_VISIBLE, _GIVEN = "CUDA_VISIBLE_DEVICES", "LEVER_GRPO_GIVEN_GPUS"


def has_joined() -> bool:
    """Whether the ranks have met."""
    distributed = sys.modules.get("torch.distributed")  # not imported here: that takes seconds
    return bool(distributed and distributed.is_initialized())


def is_first_rank(ranks: int = 1) -> bool:
    """A scheduler's tasks are ranks only if the run has several. Else each is a run of its own."""
    if has_joined():
        return bool(sys.modules["torch.distributed"].get_rank() == 0)
    names = (*_RANKS, *_TASKS) if ranks > 1 else _RANKS
    return all(os.environ.get(name, "0") == "0" for name in names)


def srun_tasks() -> int:
    """1 in a batch script itself, however many tasks the job has asked for."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def launched_tasks() -> int:
    """The processes that Hydra's launcher has started for this job."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        return int(os.environ["SUBMITIT_LOCAL_NTASKS"])
    return srun_tasks() if "SUBMITIT_EXECUTOR" in os.environ else 1


def name_local_ranks() -> None:
    """Lightning does not know submitit's local executor, but joins ranks that are named so."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        os.environ["LOCAL_RANK"] = os.environ["SUBMITIT_LOCAL_LOCALID"]
        port = 20_000 + int(os.environ["SUBMITIT_LOCAL_JOB_ID"]) % 10_000
        os.environ.setdefault("MASTER_PORT", str(port))


def note_given_gpus() -> None:
    if _VISIBLE in os.environ:
        os.environ[_GIVEN] = os.environ[_VISIBLE]


def keep_to_given_gpus() -> None:
    """Submitit's local executor hands out a machine's first GPUs, which may be someone else's."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local" and _GIVEN in os.environ:
        os.environ[_VISIBLE] = os.environ[_GIVEN]


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

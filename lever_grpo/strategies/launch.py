"""The launch of a run's ranks, unless SLURM, submitit or torchrun has started them already."""

import logging
import os
import warnings
from datetime import timedelta

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy

from lever_grpo.config.devices import Devices
from lever_grpo.errors import UserError
from lever_grpo.runtime import cluster, ranks
from lever_grpo.runtime.extras import require


def launch(settings: Devices) -> torch.device:
    """Start or join the run's ranks, and return this rank's device.

    The other ranks start now, and not at the first `fit`, so that they share all of the work.
    """
    _quieten_lightning()
    wants_gpus = settings.accelerator in ("gpu", "cuda") or accelerator(settings) == "cuda"
    if wants_gpus and (gpus := torch.cuda.device_count()) < settings.devices:
        raise UserError(f"trainer asks for {settings.devices} GPUs, and there are {gpus}.")
    if settings.strategy == "single":
        return torch.device("cuda:0" if accelerator(settings) == "cuda" else "cpu")
    if settings.strategy == "deepspeed":
        os.environ.setdefault("DS_ACCELERATOR", accelerator(settings))
        require("deepspeed", extra="deepspeed")  # before any rank starts or model loads
    cluster.name_local_ranks()
    timeout = timedelta(minutes=settings.timeout_minutes)
    try:
        fabric = Fabric(
            accelerator=accelerator(settings),
            strategy=DDPStrategy(timeout=timeout),
            devices=settings.devices,
            num_nodes=settings.num_nodes,
            plugins=cluster_environment(settings),
        )
        fabric.launch()
        ranks.connect(timeout)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The {settings.ranks} ranks could not start together: {error}") from None
    return fabric.device


def accelerator(settings: Devices) -> str:
    """Return "cuda" if the settings allow a GPU and there is one, and otherwise "cpu"."""
    return "cuda" if settings.accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def cluster_environment(settings: Devices) -> ClusterEnvironment:
    """Choose Lightning's cluster environment: torchrun's, SLURM's, or the local one.

    Left to itself, Lightning would take a SLURM job's one task for the only rank, and requeue.
    """
    if settings.strategy != "single" and TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if settings.ranks > 1 and cluster.srun_tasks() > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


def _quieten_lightning() -> None:
    """Silence Lightning's notices, and its warnings about things that the stages do on purpose."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in (
        "does not have many workers",
        "in eval mode",
        "GPU available but not",
        "LeafSpec",
        "`broadcast_buffers` is deprecated",  # its successor is newer than the oldest torch here
        "`srun` command is available",
        "sync_dist=True",  # every rank logs the same values
        "overrides the configure_model",
        "ModelCheckpoint with manual optimization",
    ):
        warnings.filterwarnings("ignore", message=f".*{advice}")

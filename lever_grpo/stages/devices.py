"""Starting the run's processes, and a Lightning Trainer for each stage."""

import logging
import warnings

import torch
from lightning_fabric import Fabric
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lever_grpo.config.schema import Devices
from lever_grpo.errors import Terminated, UserError


def launch(settings: Devices) -> torch.device:
    """Start the other ranks now, not at the first `fit`, so that they share all of the work."""
    _quieten_lightning()
    if settings.accelerator in ("gpu", "cuda") and torch.cuda.device_count() < settings.devices:
        raise UserError(
            f"trainer asks for {settings.devices} GPUs, and there are {torch.cuda.device_count()}."
        )
    if settings.strategy == "single":
        return torch.device("cuda:0" if _accelerator(settings) == "cuda" else "cpu")
    fabric = Fabric(
        accelerator=_accelerator(settings),
        strategy="ddp",
        devices=settings.devices,
        num_nodes=settings.num_nodes,
    )
    fabric.launch()
    return fabric.device


def make_trainer(settings: Devices, callbacks: list[Callback]) -> Trainer:
    ddp = settings.strategy == "ddp"
    return Trainer(
        accelerator=_accelerator(settings),
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        # A step need not reach every weight, and no buffer ever changes.
        strategy=DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
        if ddp
        else "auto",
        plugins=None if ddp else [LightningEnvironment()],  # one process, even in a SLURM job
        callbacks=callbacks,
        max_epochs=1,  # the stage's plan holds all of its epochs
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit(trainer: Trainer, module: LightningModule) -> None:
    """Lightning exits with status 0 on SIGTERM and 1 on Ctrl-C, which would hide what happened."""
    try:
        trainer.fit(module)
    except SIGTERMException:
        raise Terminated from None
    except SystemExit:
        if trainer.interrupted:
            raise KeyboardInterrupt from None
        raise
    module.to(trainer.strategy.root_device)  # Lightning leaves it on the CPU


def _accelerator(settings: Devices) -> str:
    return "cuda" if settings.accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def _quieten_lightning() -> None:
    """Its advice is about things that the stages do on purpose."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in (
        "does not have many workers",
        "in eval mode",
        "GPU available but not",
        "LeafSpec",
    ):
        warnings.filterwarnings("ignore", message=f".*{advice}")

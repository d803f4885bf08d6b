"""The `trainer` section of the config."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section

_DEEPSPEED_KEYS = {"stage", "offload_optimizer", "offload_parameters"}
# The arguments of Lightning's Trainer that are passed on.
_PASSED_ON = {"min_steps", "log_every_n_steps", "detect_anomaly", "deterministic", "benchmark"}
_PASSED_ON |= {"enable_model_summary"}
# For the others, what takes their place.
_INSTEAD = {
    "max_steps|limit_train_batches": "set grpo.max_steps or sft.max_steps, which the rate follows",
    "max_epochs|min_epochs": "set grpo.epochs or rce.epochs, since a stage is one epoch to it",
    "val_check_interval|check_val_every_n_epoch": "set each stage's eval_every",
    "limit_(val|test|predict)_batches": "set data.max_val or data.max_test",
    "overfit_batches": "set data.max_train",
    "num_sanity_val_steps|inference_mode": "the start is always validated, without gradients",
    "fast_dev_run|barebones": "the command doctor makes a few trial steps",
    "precision|plugins": "set model.dtype, or choose trainer=ddp, fsdp or deepspeed",
    "gradient_clip_\\w+": "set optimizer.max_grad_norm",
    "accumulate_grad_batches": "grpo.prompts_per_step is divided into micro-batches as need be",
    "callbacks|logger|profiler": "set +callbacks.NAME._target_=, logger= or profiler=",
    "default_root_dir": "set hydra.run.dir",
    "enable_checkpointing|model_registry": "see the settings under checkpoint",
    "enable_autolog_hparams": "the loggers always get the run's settings",
    "sync_batchnorm": "the policy trains in evaluation mode",
    "use_distributed_sampler|reload_dataloaders_\\w+": "the seed alone decides the data's order",
}
_IF_SINGLE = mark.Unused(
    lambda config: config.trainer.strategy == "single", "one process waits for no other"
)


def _duration(value: Any) -> Any:
    """Read Lightning's DD:HH:MM:SS, or its dict such as {hours: 2}."""
    units = ("days", "hours", "minutes", "seconds")
    if isinstance(value, str) and re.fullmatch(r"\d{1,5}(:\d\d){3}", value):
        value = dict(zip(units, map(int, value.split(":")), strict=True))
    try:
        return value and timedelta(**value)
    except (TypeError, OverflowError):
        raise ValueError("write it as DD:HH:MM:SS, or as {hours: 2}") from None


class Devices(Section):
    """The devices of a run, the strategy by which they share it, and `Trainer`'s arguments."""

    accelerator: Annotated[Literal["auto", "cpu", "gpu", "cuda"], mark.FreeOnPredict]
    strategy: Literal["single", "ddp", "fsdp", "deepspeed"]
    devices: PositiveInt
    num_nodes: PositiveInt
    timeout_minutes: Annotated[PositiveFloat, _IF_SINGLE] = 120
    stage: Literal[2, 3] = 2
    offload_optimizer: bool = False
    offload_parameters: bool = False
    # The limit is for one command, so a run does not store it.
    max_time: Annotated[timedelta | None, BeforeValidator(_duration)] = Field(None, exclude=True)
    min_steps: PositiveInt | None = None
    log_every_n_steps: PositiveInt = 1
    detect_anomaly: bool = False
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    enable_model_summary: bool = False
    enable_progress_bar: bool = True

    def lightning_arguments(self) -> dict[str, Any]:
        """Return the settings that Lightning's `Trainer` takes as they are."""
        return {name: getattr(self, name) for name in _PASSED_ON}

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_arguments(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            for pattern, instead in _INSTEAD.items():
                if re.fullmatch(pattern, name):
                    raise ValueError(f"Lightning's {name} has no place here: {instead}")
        return values

    @property
    def ranks(self) -> int:
        """The number of processes, over all nodes."""
        return self.devices * self.num_nodes

    @property
    def shards_weights(self) -> bool:
        """Whether each rank holds only a part of the weights."""
        return self.strategy == "fsdp" or self.stage == 3

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.strategy == "single" and self.ranks > 1:
            raise ValueError("several devices or nodes need trainer=ddp, fsdp or deepspeed")
        if self.strategy != "deepspeed" and (keys := _DEEPSPEED_KEYS & self.model_fields_set):
            raise ValueError(f"trainer.{min(keys)} needs trainer=deepspeed")
        if self.offload_parameters and self.stage != 3:
            raise ValueError("trainer.offload_parameters needs trainer.stage=3")
        return self

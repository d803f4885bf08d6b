"""The devices of a run, and how they share it."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from lever_grpo.config.section import Section

_OF_DEEPSPEED = {"stage", "offload_optimizer", "offload_parameters"}


class Devices(Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    strategy: Literal["single", "ddp", "fsdp", "deepspeed"]
    devices: PositiveInt
    num_nodes: PositiveInt
    timeout_minutes: PositiveFloat = 120
    stage: Literal[2, 3] = 2
    offload_optimizer: bool = False
    offload_parameters: bool = False

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes

    @model_validator(mode="after")
    def _fit_the_strategy(self) -> Self:
        if self.strategy == "single" and self.ranks > 1:
            raise ValueError("several devices or nodes need trainer=ddp, fsdp or deepspeed")
        if self.strategy != "deepspeed" and (own := _OF_DEEPSPEED & self.model_fields_set):
            raise ValueError(f"trainer.{min(own)} needs trainer=deepspeed")
        if self.offload_parameters and self.stage != 3:
            raise ValueError("trainer.offload_parameters needs trainer.stage=3")
        return self

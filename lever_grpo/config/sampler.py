"""The `sampler` section of the config."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section

_IF_NOT_STARTED = mark.Unused(
    lambda config: getattr(config.sampler, "base_url", None),
    "the server at sampler.base_url is running already",
)
_IF_NO_CORRECTION = mark.Unused(
    lambda config: config.sampler.correction == "none", "sampler.correction=none"
)


class SamplerSettings(Section):
    """How far ahead a sampler works, and the importance correction for what it has drawn."""

    runs_policy: ClassVar[bool]  # whether it samples with the trainer's own model

    max_staleness: Annotated[NonNegativeInt, mark.GrpoOnly] = 0
    correction: Annotated[
        Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"],
        mark.GrpoOnly,
    ] = "token_truncate"
    max_weight: Annotated[float, Field(gt=1), mark.GrpoOnly, _IF_NO_CORRECTION] = 2.0


class LocalSampling(SamplerSettings):
    """Sampling by the policy itself, in the trainer's process."""

    runs_policy = True

    name: Literal["local"]


class VllmSampling(SamplerSettings):
    """Sampling by a vLLM server."""

    runs_policy = False

    name: Literal["vllm"]
    base_url: Annotated[
        Annotated[str, Field(pattern=r"^https?://")] | None, mark.Incidental, mark.MayHoldSecret
    ]
    python: Annotated[str | None, mark.Incidental, _IF_NOT_STARTED]
    gpus: Annotated[list[NonNegativeInt] | None, mark.Incidental, _IF_NOT_STARTED]
    arguments: Annotated[list[str], mark.Incidental, mark.MayHoldSecret, _IF_NOT_STARTED]
    sleep: Annotated[bool | None, mark.Incidental]
    weights_dir: Annotated[str | None, mark.Incidental]
    timeout: Annotated[PositiveFloat, mark.Incidental]
    outage_timeout: Annotated[PositiveFloat, mark.Incidental]

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.sleep and self.max_staleness:
            raise ValueError("sampler.sleep=true takes turns, so it needs sampler.max_staleness=0")
        return self


SamplerConfig = Annotated[LocalSampling | VllmSampling, Field(discriminator="name")]

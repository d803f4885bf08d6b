"""The settings of GRPO itself: its length, advantage, loss, KL term, schedule and curriculum."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lever_grpo.config import markers as mark
from lever_grpo.config.section import Section, Share

MAX_SAMPLES = 4096  # of one example
GroupSize = Annotated[int, Field(ge=2, le=MAX_SAMPLES)]
PromptsPerStep = Annotated[int, Field(ge=1, le=65_536)]

_IF_NO_KL = mark.Unused(lambda config: config.kl.name == "none", "kl=none has no KL term")
_IF_CONSTANT = mark.Unused(
    lambda config: config.lr.name == "constant", "lr=constant does not decay"
)
_IF_SELECTOR = mark.Unused(
    lambda config: config.task == "selector", "a selector has an exact KL and a fixed length"
)


class Named(Section):
    """A section that names a function: a built-in one, or `file.py:function`.

    Its other keys are the function's arguments.
    """

    model_config = ConfigDict(extra="allow")
    name: Annotated[str, mark.FunctionName]

    @property
    def is_own(self) -> bool:
        """Whether it is a user's function."""
        return ":" in self.name

    def left_over(self, *excluded: str) -> dict[str, Any]:
        """Return the keys of a built-in function that the user's replaces, and need not take."""
        return self.arguments(*excluded, *self.model_extra or ()) if self.is_own else {}

    def arguments(self, *excluded: str) -> dict[str, Any]:
        """Return the function's keyword arguments: every key set but `name` and `excluded`."""
        return self.model_dump(exclude={"name", *excluded}, exclude_unset=True)


class Advantage(Named):
    """The advantage estimator, and the scale and limit applied to its result."""

    scale: PositiveFloat
    limit: PositiveFloat
    std_floor: PositiveFloat | None = None
    ties: Literal["mean", "position"] | None = None


class LossConfig(Named):
    """The policy loss, and the settings of the built-in ones."""

    max_ratio: PositiveFloat | None = None
    temperature_positive: PositiveFloat | None = None
    temperature_negative: PositiveFloat | None = None


class ClipConfig(Section):
    """PPO's clipping of the probability ratio to [1 - low, 1 + high]."""

    name: Literal["ppo", "higher", "gspo"]
    low: Annotated[float, Field(ge=0, lt=1)]
    high: NonNegativeFloat


class Off(Section):
    """The option `none` of a config group."""

    name: Literal["none"]


class NoKL(Off):
    """No KL term, and so no reference policy."""

    # A recipe's beta is left over when the user turns the KL off.
    beta: Annotated[float | None, _IF_NO_KL] = None


class FixedKL(Section):
    """A KL term with the constant weight `beta`."""

    name: Literal["fixed"]
    beta: NonNegativeFloat


class AdaptiveKL(Section):
    """A KL term whose weight `beta` is adjusted to bring the KL toward `target`."""

    name: Literal["adaptive"]
    beta: PositiveFloat
    target: PositiveFloat
    rate: Annotated[float, Field(gt=0, lt=1)]
    min_beta: PositiveFloat
    max_beta: PositiveFloat

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.min_beta <= self.beta <= self.max_beta:
            raise ValueError("kl.beta must lie between kl.min_beta and kl.max_beta")
        return self


KLConfig = Annotated[FixedKL | AdaptiveKL | NoKL, Field(discriminator="name")]


class Schedule(Section):
    """The learning-rate schedule of GRPO."""

    name: Literal["constant", "linear", "cosine"]
    warmup_steps: NonNegativeInt
    floor: Annotated[Share, _IF_CONSTANT] = 0.0
    on_extension: Annotated[Literal["continue", "stretch"], mark.FreeOnResume] = "continue"


class PositiveFirst(Section):
    """A curriculum whose first epochs use only examples with a correct sample."""

    name: Literal["positive_first"]
    epochs: Annotated[int, Field(ge=1, le=1000)]


class EasyToHard(Section):
    """A curriculum that starts with the easiest examples, and admits the rest over `epochs`."""

    name: Literal["easy_to_hard"]
    epochs: Annotated[int, Field(ge=1, le=1000)]
    start_share: Annotated[float, Field(gt=0, lt=1)]


class Adaptive(Section):
    """A curriculum that gives the turns of solved and hopeless prompts to partly solved ones."""

    name: Literal["adaptive"]
    solved: Annotated[float, Field(gt=0, le=1)]
    revisit: Share
    max_replay: Annotated[float, Field(ge=0, lt=1)]


Curriculum = Annotated[Off | PositiveFirst | EasyToHard | Adaptive, Field(discriminator="name")]


class Grpo(Section):
    """The length, batches and loss of the GRPO stage."""

    mode: Literal["offline", "online"]
    epochs: Annotated[NonNegativeInt | None, mark.StillUsed]
    online_steps: NonNegativeInt
    max_steps: Annotated[NonNegativeInt | None, mark.StillUsed]
    lr: PositiveFloat
    group_size: Annotated[GroupSize | None, mark.StillUsed]  # it sizes the stored groups too
    prompts_per_step: PromptsPerStep
    updates_per_rollout: Annotated[int, Field(ge=1, le=1000)]
    ratio: Literal["token", "sequence"]
    reduction: Literal["sequence_mean", "token_mean", "constant", "sequence_sum"]
    entropy_coef: NonNegativeFloat
    kl_bias_correction: Annotated[bool, _IF_NO_KL, _IF_SELECTOR]
    overlong_share: Annotated[Share, _IF_SELECTOR]
    mask_truncated: bool
    resample_rounds: NonNegativeInt
    eval_every: PositiveInt

    @property
    def skipped(self) -> bool:
        """Whether the run has no GRPO stage."""
        return self.epochs == 0 or self.max_steps == 0

    @property
    def samples_online(self) -> bool:
        """Whether any GRPO step samples new groups from the policy."""
        return not self.skipped and (self.mode == "online" or self.online_steps > 0)

    @property
    def full_group_size(self) -> int:
        """The number of samples in a group: `group_size`, or 8 if that is null."""
        return self.group_size or 8

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            raise ValueError("grpo.epochs and grpo.max_steps can't both be null")
        for key in ("max_steps", "online_steps"):
            if (getattr(self, key) or 0) % self.updates_per_rollout:
                raise ValueError(f"grpo.{key} must be a multiple of grpo.updates_per_rollout")
        if self.online_steps and (self.mode == "online" or self.epochs is None):
            raise ValueError(
                "grpo.online_steps needs grpo.mode=offline and a number of grpo.epochs"
            )
        return self

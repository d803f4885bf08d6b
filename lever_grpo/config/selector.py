"""The settings of the selector's recipes."""

import string
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from lever_grpo.config import algorithm, schema
from lever_grpo.config import markers as mark
from lever_grpo.config.markers import Skipped, Unused
from lever_grpo.config.media import ImageEncoder, Images
from lever_grpo.config.section import Section

MAX_SHOTS = 8
Method = Literal["helpful", "misleading", "sampled", "random", "nearest", "beam"]
PoolKind = Literal["nearest", "nearest_text", "nearest_image", "random", "mixed"]
Reader = Annotated[schema.LocalModel | schema.EndpointModel, Field(discriminator="kind")]
Shots = Annotated[int, Field(ge=1, le=MAX_SHOTS)]

_IF_NO_TEXT = Unused(
    lambda config: config.data.embeddings, "data.embeddings takes the place of text and the reader"
)
_IF_NO_IMAGES = Unused(lambda config: not config.image_encoder.name, "there is no image_encoder")
_IF_NOT_GENERATED = Unused(
    lambda config: config.data.train or config.data.embeddings or config.image_encoder.name,
    "it is for the generated text",
)
_IF_NOT_DRAWN = Unused(
    lambda config: config.data.train or not config.image_encoder.name, "it is for generated images"
)
_IF_NOT_LEVER_PLUS = Unused(
    lambda config: not config.data.embeddings,
    "it is for Lever-Plus files, given as data.rollouts and data.embeddings",
)
_IF_ROLLOUTS = Unused(
    lambda config: config.data.rollouts, "the stored groups come from data.rollouts"
)
_IF_ONLY_ROLLOUTS = Unused(
    lambda config: config.data.rollouts and not config.grpo.samples_online, _IF_ROLLOUTS.reason
)
_NEVER_TRUNCATED = Unused(lambda config: True, "a selection is never truncated")
_IF_NO_RCE = Skipped(lambda config: not config.rce.epochs, "rce.epochs=0 skips RCE")
_IF_ONLY_ONLINE = Skipped(
    lambda config: not config.rce.epochs and config.grpo.mode == "online", _IF_NO_RCE.reason
)
_IF_STORED_POOLS = Skipped(
    lambda config: config.data.embeddings, "the file's groups decide that, but for new queries"
)


class SelectorData(schema.Data):
    """A selector's data: labelled text, or stored groups with their embeddings."""

    train: Annotated[schema.Sources | None, _IF_NO_TEXT]
    val: Annotated[schema.Sources | None, _IF_NO_TEXT]
    test: Annotated[schema.Sources | None, _IF_NO_TEXT]
    input_column: Annotated[str | None, _IF_NO_TEXT]
    prompt_columns: Annotated[list[str] | None, _IF_NO_TEXT]
    target_column: Annotated[str | None, _IF_NO_TEXT]
    task_column: Annotated[str | None, _IF_NO_TEXT]
    media_root: Annotated[str | None, _IF_NO_IMAGES]
    sample: Annotated[Literal["labels", "votes"], _IF_NOT_GENERATED]
    scenes: Annotated[int, Field(ge=2, le=100_000), _IF_NOT_DRAWN]
    rollouts: Annotated[str | None, mark.LocalPath, mark.FreeOnResume]
    embeddings: Annotated[str | None, mark.LocalPath, mark.FreeOnResume]
    keep_fallback: Annotated[bool, _IF_NOT_LEVER_PLUS]
    rescale_scores: Annotated[bool, _IF_NOT_LEVER_PLUS]


class SelectorGrpo(algorithm.Grpo):
    """The GRPO stage of a selector."""

    group_size: Annotated[algorithm.GroupSize | None, mark.UsedByCollect, _IF_ONLY_ROLLOUTS]
    mask_truncated: Annotated[bool, _NEVER_TRUNCATED]


class Selector(Section):
    """The selector's network, and the pool of candidates that it picks from."""

    encoder: Annotated[str, mark.LocalPath, mark.UsedByCollect, _IF_NO_TEXT]
    shots: Annotated[Shots, mark.UsedByCollect, mark.FreeOnPredict, _IF_STORED_POOLS]
    pool_size: Annotated[PositiveInt, mark.UsedByCollect, mark.FreeOnPredict, _IF_STORED_POOLS]
    pool: Annotated[PoolKind, mark.UsedByCollect, mark.FreeOnPredict, _IF_STORED_POOLS]
    width: Annotated[int, Field(ge=1, le=16_384)]
    layers: Annotated[int, Field(ge=0, le=128)]
    use_answers: Annotated[bool, _IF_NO_TEXT]
    freeze_backbone: Annotated[bool, mark.GrpoOnly]

    @model_validator(mode="after")
    def _check_pool_size(self) -> Self:
        if self.pool_size < self.shots:
            raise ValueError(
                f"selector.pool_size={self.pool_size} is smaller than the number of picks, "
                f"selector.shots={self.shots}"
            )
        return self


class Prompting(Section):
    """How demonstrations and a query become the reader's prompt."""

    instruction: Annotated[str, mark.FreeOnPredict]
    template: Annotated[str, mark.FreeOnPredict]
    max_new_tokens: PositiveInt | None

    @field_validator("instruction", "template")
    @classmethod
    def _unescape_line_breaks(cls, text: str) -> str:
        return text.replace("\\n", "\n")  # a shell passes a backslash and an n

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        fields = [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
        if fields != ["input", "answer"] or "{answer}\n" not in template:
            raise ValueError("it needs {input}, then {answer} and a line break, and no other field")
        return template


class Collect(Section):
    """How the stored groups of RCE and offline GRPO are proposed, and how many are scored."""

    max_prompts: Annotated[int, Field(ge=2)]
    methods: Annotated[list[Method], Field(min_length=1)]


class Rce(Section):
    """The reward-weighted cross-entropy stage that precedes a selector's GRPO."""

    epochs: Annotated[NonNegativeInt, mark.StillUsed]
    lr: PositiveFloat
    temp_start: PositiveFloat
    temp_end: PositiveFloat
    prompts_per_step: algorithm.PromptsPerStep
    skip_failed_groups: bool
    eval_every: PositiveInt

    title: ClassVar = "RCE"
    max_steps: ClassVar = None


class SelectorReward(algorithm.Named):
    """The function that rewards a selection, and the weights of the built-in ones' terms."""

    hard_weight: NonNegativeFloat = 1.0
    soft_weight: NonNegativeFloat = 1.0
    rel_weight: NonNegativeFloat = 0.1


class SelectorConfig(schema.Config):
    """The whole config of a run that trains a demonstration selector."""

    task: Literal["selector"]
    data: Annotated[SelectorData, mark.UsedByCollect]
    grpo: SelectorGrpo
    model: Annotated[Reader, mark.UsedByCollect, mark.FreeOnEvaluate, _IF_NO_TEXT]
    reward: Annotated[SelectorReward, mark.MayHoldSecret, mark.UsedByCollect, mark.FreeOnEvaluate]
    selector: Selector
    reader: Annotated[Prompting, mark.UsedByCollect, mark.FreeOnEvaluate, _IF_NO_TEXT]
    collect: Annotated[Collect, mark.UsedByCollect, _IF_ROLLOUTS, _IF_ONLY_ONLINE]
    rce: Annotated[Rce, _IF_NO_RCE]
    media: Annotated[Images, _IF_NO_IMAGES]
    image_encoder: Annotated[ImageEncoder, _IF_NO_TEXT]

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if self.sampler.name != "local":
            raise ValueError(
                "a selector samples for itself. To serve its reader, use model=endpoint"
            )
        if self.sampler.max_staleness:
            raise ValueError(
                "a selector's picks take no time to sample, so sampler.max_staleness is 0"
            )
        if self.data.embeddings and not self.data.rollouts:
            raise ValueError("data.embeddings needs data.rollouts, the groups that refer to it")
        if self.image_encoder.name and isinstance(self.model, schema.EndpointModel):
            raise ValueError("rows with images need a local reader, not model=endpoint")
        if self.selector.pool == "nearest_image" and not self.image_encoder.name:
            raise ValueError("selector.pool=nearest_image needs an image_encoder")
        if self.data.embeddings and self.eval.samples:
            raise ValueError("eval.samples needs text for the reader, and data.embeddings has none")
        if self.data.embeddings and self.grpo.samples_online:
            raise ValueError(
                "online GRPO needs text for the reader, and data.embeddings has none. "
                "Use grpo.mode=offline grpo.online_steps=0"
            )
        return self

    @property
    def weighs_stored_groups(self) -> bool:
        return super().weighs_stored_groups or self.rce.epochs > 0

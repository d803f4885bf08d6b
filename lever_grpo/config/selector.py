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

from lever_grpo.config.media import ImageEncoder, Images
from lever_grpo.config.schema import Config, Data, EndpointModel, LocalModel, Named
from lever_grpo.config.section import Section

Method = Literal["helpful", "misleading", "sampled", "random", "nearest", "beam"]
PoolKind = Literal["nearest", "nearest_text", "nearest_image", "random", "mixed"]
MAX_SHOTS = 8


class SelectorData(Data):
    sample: Literal["labels", "votes"]
    rollouts: str | None
    embeddings: str | None
    keep_fallback: bool
    rescale_scores: bool


class Selector(Section):
    encoder: str
    shots: Annotated[int, Field(ge=1, le=MAX_SHOTS)]
    pool_size: PositiveInt
    pool: PoolKind
    width: PositiveInt
    layers: NonNegativeInt
    use_answers: bool
    freeze_backbone: bool

    @model_validator(mode="after")
    def _pool_holds_the_picks(self) -> Self:
        if self.pool_size < self.shots:
            raise ValueError(
                f"selector.pool_size={self.pool_size} is smaller than the number of picks, "
                f"selector.shots={self.shots}"
            )
        return self


class Prompting(Section):
    instruction: str
    template: str
    max_new_tokens: PositiveInt | None

    @field_validator("instruction", "template")
    @classmethod
    def _line_breaks(cls, text: str) -> str:
        return text.replace("\\n", "\n")  # a shell passes the two characters

    @field_validator("template")
    @classmethod
    def _has_both_fields(cls, template: str) -> str:
        fields = [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
        if fields != ["input", "answer"] or "{answer}\n" not in template:
            raise ValueError("it needs {input}, then {answer} and a line break, and no other field")
        return template


class Collect(Section):
    max_prompts: Annotated[int, Field(ge=2)]
    methods: Annotated[list[Method], Field(min_length=1)]


class Rce(Section):
    epochs: NonNegativeInt
    lr: PositiveFloat
    temp_start: PositiveFloat
    temp_end: PositiveFloat
    prompts_per_step: PositiveInt
    skip_failed_groups: bool
    eval_every: PositiveInt

    title: ClassVar = "RCE"
    max_steps: ClassVar = None


class SelectorReward(Named):
    hard_weight: NonNegativeFloat = 1.0
    soft_weight: NonNegativeFloat = 1.0
    rel_weight: NonNegativeFloat = 0.1


class SelectorConfig(Config):
    task: Literal["selector"]
    data: SelectorData
    model: Annotated[LocalModel | EndpointModel, Field(discriminator="kind")]
    reward: SelectorReward
    selector: Selector
    reader: Prompting
    collect: Collect
    rce: Rce
    media: Images
    image_encoder: ImageEncoder

    for_prediction: ClassVar = (
        *Config.for_prediction,
        *("selector.shots", "selector.pool", "selector.pool_size"),
        *("reader.instruction", "reader.template"),
    )
    for_evaluation: ClassVar = (*Config.for_evaluation, *for_prediction, "model", "reader")

    @model_validator(mode="after")
    def _files_suffice(self) -> Self:
        if self.data.embeddings and not self.data.rollouts:
            raise ValueError("data.embeddings needs data.rollouts, the groups that refer to it")
        if self.image_encoder.name and isinstance(self.model, EndpointModel):
            raise ValueError("rows with images need a local reader, not model=endpoint")
        if self.selector.pool == "nearest_image" and not self.image_encoder.name:
            raise ValueError("selector.pool=nearest_image needs an image_encoder")
        if self.data.embeddings and self.grpo.samples_online:
            raise ValueError(
                "online GRPO needs text for the reader, and data.embeddings has none. "
                "Use grpo.mode=offline grpo.online_steps=0"
            )
        return self

    @property
    def weighs_stored_groups(self) -> bool:
        return super().weighs_stored_groups or self.rce.epochs > 0

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        idle["grpo.mask_truncated"] = "a selection is never truncated"
        if not self.image_encoder.name:
            idle |= dict.fromkeys(["media", "data.media_root"], "there is no image_encoder")
        if self.data.embeddings:
            text = [
                "image_encoder",
                "model",
                "reader",
                "collect",
                "selector.encoder",
                "selector.use_answers",
            ]
            text += [f"data.{key}" for key in ("train", "val", "test")]
            text += [f"data.{key}_column" for key in ("input", "target", "task")]
            idle |= dict.fromkeys(text, "data.embeddings takes the place of text and the reader")
        if self.data.train or self.data.embeddings or self.image_encoder.name:
            idle["data.sample"] = "it is for the generated text"
        if self.data.rollouts:
            idle["collect"] = "the stored groups come from data.rollouts"
            if not self.grpo.samples_online:
                idle["grpo.group_size"] = idle["collect"]
        if not self.data.embeddings:
            for key in ("data.keep_fallback", "data.rescale_scores"):
                idle[key] = "it is for Lever-Plus files, given as data.rollouts and data.embeddings"
        return idle

    def skipped_settings(self) -> dict[str, str]:
        skipped = super().skipped_settings()
        if not self.rce.epochs:
            own = [f"rce.{key}" for key in Rce.model_fields if key != "epochs"]
            own += ["collect"] if self.grpo.mode == "online" else []
            skipped |= dict.fromkeys(own, "rce.epochs=0 skips RCE")
        if self.data.embeddings:
            pools = ["selector.pool", "selector.pool_size", "selector.shots"]
            skipped |= dict.fromkeys(pools, "the file's groups decide that, but for new queries")
        return skipped

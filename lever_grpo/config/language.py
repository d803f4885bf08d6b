"""The settings of the recipes that train a language model."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lever_grpo.config.media import Media, Segmenter
from lever_grpo.config.schema import Config, Data, LocalModel, Sampling, Server
from lever_grpo.config.section import Section

Text = Annotated[str, Field(min_length=1)]


class LanguageData(Data):
    kind: Annotated[str, Field(pattern=r"^[a-z_]+$")]
    bbq_reply: Literal["letter", "text"]


class Decoding(Sampling):
    top_p: Annotated[float, Field(gt=0, le=1)]
    min_new_tokens: NonNegativeInt
    max_new_tokens: PositiveInt
    presence_penalty: float
    frequency_penalty: float
    stop: list[Text]
    batch_size: PositiveInt

    @model_validator(mode="after")
    def _room_to_end(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("sampling.min_new_tokens is above sampling.max_new_tokens")
        return self


class Chat(Section):
    system: str | None
    wrap_text: bool
    prerendered: bool
    arguments: dict[str, Any]
    max_prompt_tokens: PositiveInt | None


class Lora(Section):
    r: NonNegativeInt
    alpha: PositiveInt | None
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["all-linear"]


class Execution(Section):
    attention: Literal["shared", "sdpa", "eager", "flash_attention_2"]
    gradient_checkpointing: bool


class Sft(Section):
    max_steps: NonNegativeInt
    lr: PositiveFloat
    prompts_per_step: PositiveInt
    eval_every: PositiveInt

    # RCE on groups of one.
    title: ClassVar = "SFT"
    epochs: ClassVar = None
    temp_start: ClassVar = 1.0
    temp_end: ClassVar = 1.0
    skip_failed_groups: ClassVar = False


class Functions(Section):
    name: Literal["functions"]
    functions: Annotated[list[Text], Field(min_length=1)]
    weights: list[float] | None
    accuracy: list[str] | None
    correct_at: float
    timeout: PositiveFloat

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(
                f"reward.weights has {len(self.weights)} values for {len(self.functions)} functions"
            )
        if self.weights is not None and not any(self.weights):
            raise ValueError("reward.weights are all 0, which leaves nothing to train on")
        return self


class Judge(Server):
    name: str | None  # type: ignore[assignment]
    base_url: Annotated[str, Field(pattern=r"^https?://")] | None  # type: ignore[assignment]
    rubric: Text
    low: float
    high: float
    tasks: list[str] | None
    temperature: NonNegativeFloat


class LanguageConfig(Config):
    task: Literal["language"]
    data: LanguageData
    model: LocalModel
    reward: Functions
    sampling: Decoding
    chat: Chat
    lora: Lora
    execution: Execution
    sft: Sft
    judge: Judge
    media: Media
    segmenter: Segmenter
    tune_mm_llm: bool
    tune_mm_mlp: bool
    tune_mm_vision: bool

    for_prediction: ClassVar = (
        *Config.for_prediction,
        *(
            "chat",
            "execution.attention",
            "model.dtype",
            "media",
            "segmenter.name",
            "segmenter.size",
        ),
        *(
            f"sampling.{key}"
            for key in Decoding.model_fields
            if key not in ("temperature", "top_p")
        ),
    )
    for_evaluation: ClassVar = (*Config.for_evaluation, *for_prediction, "judge")

    @property
    def trained_parts(self) -> list[str]:
        return [part for part in ("llm", "mlp", "vision") if getattr(self, f"tune_mm_{part}")]

    @model_validator(mode="after")
    def _fits_a_language_model(self) -> Self:
        if self.grpo.mode != "online":
            raise ValueError("a language model samples for itself, so it needs grpo.mode=online")
        if "judge" in self.reward.functions and not (self.judge.name and self.judge.base_url):
            raise ValueError("the judge needs judge.name and judge.base_url")
        if self.chat.wrap_text and self.chat.prerendered:
            raise ValueError("chat.wrap_text and chat.prerendered exclude each other")
        if not self.trained_parts:
            raise ValueError("tune_mm_llm, tune_mm_mlp and tune_mm_vision are all off")
        if self.trainer.strategy == "deepspeed" and self.model.dtype == "float16":
            raise ValueError("trainer=deepspeed takes model.dtype=bfloat16 or float32")
        if self.judge.low >= self.judge.high:
            raise ValueError("judge.low must be below judge.high")
        return self

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if "judge" not in self.reward.functions:
            idle["judge"] = "reward.functions does not list judge"
        if not self.lora.r:
            idle |= dict.fromkeys(["lora.alpha", "lora.targets"], "lora.r=0 trains every weight")
        elif self.init_from and any(Path(self.init_from).glob("**/adapter_config.json")):
            idle |= dict.fromkeys(["lora.alpha", "lora.targets"], "init_from's adapter has its own")
        if self.data.kind != "negative_points":
            idle["segmenter"] = "only negative_points makes masks"
        if self.data.kind == "video_qa":
            columns = [f"data.{key}_column" for key in ("input", "target")]
            idle |= dict.fromkeys(columns, "Qwen-VL's rows have fixed fields")
        if self.data.kind == "fairness_hallucination":
            columns = [f"data.{key}_column" for key in ("input", "target", "task")]
            idle |= dict.fromkeys(columns, "BBQ and HaluEval rows have fixed fields")
        else:
            idle["data.bbq_reply"] = "the rows are not BBQ's"
        return idle

    def skipped_settings(self) -> dict[str, str]:
        own = [] if self.sft.max_steps else ["sft.lr", "sft.prompts_per_step", "sft.eval_every"]
        return super().skipped_settings() | dict.fromkeys(own, "sft.max_steps=0 skips SFT")

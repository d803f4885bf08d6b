"""The settings of the recipes that train a language model."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from lever_grpo.config import markers as mark
from lever_grpo.config.algorithm import PromptsPerStep
from lever_grpo.config.environment import EnvironmentSettings
from lever_grpo.config.markers import Skipped, Unused
from lever_grpo.config.media import Media, Segmenter
from lever_grpo.config.schema import Config, Data, Dtype, LocalModel, Sampling, Server, Sources
from lever_grpo.config.section import Section, Share, with_line_breaks

Text = Annotated[str, Field(min_length=1)]
SetName = Annotated[str, Field(pattern=r"^[\w-]+$")]
HeldOut = Sources | Annotated[dict[SetName, Sources], Field(min_length=1)]  # one set, or named ones
Attention = Literal["shared", "sdpa", "eager", "flash_attention_2"]

_IF_VIDEO = Unused(
    lambda config: config.data.kind == "video_qa", "Qwen-VL's rows have fixed fields"
)
_IF_NO_DRAWN_CLIPS = Unused(
    lambda config: config.data.train or not _IF_VIDEO.when(config), "it is for generated clips"
)
_IF_BBQ = Unused(
    lambda config: config.data.kind == "fairness_hallucination",
    "BBQ and HaluEval rows have fixed fields",
)
_IF_NOT_BBQ = Unused(lambda config: not _IF_BBQ.when(config), "the rows are not BBQ's")
_IF_NO_MASKS = Unused(
    lambda config: config.data.kind not in ("negative_points", "refine_mask"),
    "only negative_points and refine_mask make masks",
)
_IF_MASKS = Unused(lambda config: not _IF_NO_MASKS.when(config), "the prompt is the phrase alone")
_IF_NO_JUDGE = Unused(
    lambda config: "judge" not in config.reward.functions, "reward.functions does not list judge"
)
_IF_NO_TEACHER = Unused(lambda config: not config.teacher.name, "teacher.name is not set")
_IF_ONE_TURN = Unused(
    lambda config: not config.environment.has_episodes,
    "there is no environment.tools, environment.factory or environment.agent",
)
_IF_NO_LORA = Unused(lambda config: not config.lora.r, "lora.r=0 trains every weight")
_IF_ADAPTER = Unused(lambda config: config.loads_adapter, "init_from's adapter has its own")
_IF_NO_SFT = Skipped(lambda config: not config.sft.max_steps, "sft.max_steps=0 skips SFT")


class LanguageData(Data):
    """A language model's data, and the task that reads its rows."""

    input_column: Annotated[str | None, _IF_VIDEO, _IF_BBQ]
    prompt_columns: Annotated[list[str] | None, _IF_VIDEO, _IF_BBQ, _IF_MASKS]
    target_column: Annotated[str | None, _IF_VIDEO, _IF_BBQ]
    task_column: Annotated[str | None, _IF_BBQ]
    val: HeldOut | None  # type: ignore[assignment]
    test: HeldOut | None  # type: ignore[assignment]
    kind: Annotated[str, Field(pattern=r"^[a-z_]+$|:"), mark.FunctionName]
    bbq_reply: Annotated[Literal["letter", "text"], _IF_NOT_BBQ]
    sample: Annotated[Literal["short", "long"], _IF_NO_DRAWN_CLIPS]

    @property
    def is_own_task(self) -> bool:
        """Whether `kind` names a user's class."""
        return ":" in self.kind


class PolicyModel(LocalModel):
    """The language model that is trained."""

    dtype: Annotated[Dtype, mark.FreeOnPredict]
    quantization: Annotated[Literal["nf4"] | None, mark.FreeOnPredict]


class Decoding(Sampling):
    """How a language model's completions are sampled, and where they end."""

    temperature: Annotated[PositiveFloat, mark.FreeOnEvaluate]
    top_p: Annotated[float, Field(gt=0, le=1), mark.FreeOnEvaluate]
    top_k: Annotated[NonNegativeInt | None, mark.FreeOnEvaluate] = None
    min_p: Annotated[Share, mark.FreeOnEvaluate] = 0.0
    min_new_tokens: Annotated[NonNegativeInt, mark.FreeOnPredict]
    max_new_tokens: Annotated[PositiveInt, mark.FreeOnPredict]
    presence_penalty: Annotated[float, mark.FreeOnPredict]
    frequency_penalty: Annotated[float, mark.FreeOnPredict]
    stop: Annotated[list[Text], mark.FreeOnPredict]
    batch_size: Annotated[PositiveInt | None, mark.FreeOnPredict, mark.FreeOnResume]

    @property
    def changes_probabilities(self) -> bool:
        """Whether tokens are drawn with other probabilities than the policy's own."""
        cuts_tail = self.top_p < 1 or self.top_k or self.min_p
        penalises = self.presence_penalty or self.frequency_penalty
        return bool(cuts_tail or penalises or self.min_new_tokens)

    @field_validator("stop")
    @classmethod
    def _read_line_breaks(cls, strings: list[str]) -> list[str]:
        """Read a typed `\\n` as a line break. Where it may be LaTeX, stop at either reading."""
        readings = (x for s in strings for x in (with_line_breaks(s), s.replace("\\n", "\n")))
        return list(dict.fromkeys(readings))

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("sampling.min_new_tokens is above sampling.max_new_tokens")
        return self


class Chat(Section):
    """How a row becomes a prompt through the chat template."""

    template: Annotated[Text | None, mark.LocalPath]
    system: Annotated[str | None, mark.TypedText]
    wrap_text: bool | None
    prerendered: bool
    arguments: dict[str, Any]
    max_prompt_tokens: PositiveInt | None


class Lora(Section):
    """The LoRA adapter. With `r=0` there is none, and every weight is trained."""

    r: Annotated[int, Field(ge=0, le=4096), mark.StillUsed]
    alpha: PositiveInt | None
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["attention", "all-linear"]


class Execution(Section):
    """How the model's forward pass is run, which decides its speed and memory."""

    attention: Annotated[Attention, mark.FreeOnPredict]
    gradient_checkpointing: Annotated[bool | None, mark.FreeOnResume]
    memory_gb: Annotated[PositiveFloat | None, mark.FreeOnPredict, mark.Incidental]
    compile: Annotated[bool | None, mark.FreeOnPredict, mark.Incidental]
    isolation: Annotated[Literal["auto", "process", "none"], mark.FreeOnPredict, mark.Incidental]
    cuda_graphs: Annotated[bool, mark.FreeOnPredict, mark.Incidental]


class Sft(Section):
    """The supervised stage that precedes a language model's GRPO."""

    max_steps: Annotated[NonNegativeInt, mark.StillUsed]
    lr: PositiveFloat
    prompts_per_step: PromptsPerStep
    eval_every: PositiveInt

    # SFT runs as RCE on groups of one sample, with these of RCE's settings fixed.
    title: ClassVar = "SFT"
    epochs: ClassVar = None
    temp_start: ClassVar = 1.0
    temp_end: ClassVar = 1.0
    skip_failed_groups: ClassVar = False


class Functions(Section):
    """The reward functions, their weights, and which of them say what is correct."""

    name: Literal["functions"]
    functions: Annotated[list[Text], Field(min_length=1), mark.FunctionName]
    weights: list[float] | None
    accuracy: list[str] | None
    correct_at: float
    completions: Literal["auto", "text", "messages"] = "auto"
    timeout: Annotated[PositiveFloat, mark.FreeOnResume]
    retries: Annotated[NonNegativeInt, mark.FreeOnResume] = 2
    workers: Annotated[PositiveInt, mark.Incidental] = 1
    on_error: Annotated[Literal["stop", "skip"], mark.FreeOnResume] = "stop"

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(
                f"reward.weights has {len(self.weights)} values for {len(self.functions)} functions"
            )
        if self.weights is not None and not any(self.weights):
            raise ValueError("reward.weights are all 0, which leaves nothing to train on")
        return self


class Completions(Section):
    """Which of GRPO's groups are written down for people to read."""

    every_steps: PositiveInt | None
    groups: PositiveInt
    max_characters: Annotated[int, Field(ge=2)]
    max_mb: PositiveFloat


class Judge(Server):
    """The model behind a server that scores completions against a rubric."""

    name: str | None  # type: ignore[assignment]
    base_url: Annotated[str, Field(pattern=r"^https?://")] | None  # type: ignore[assignment]
    rubric: Annotated[Text, mark.TypedText]
    low: float
    high: float
    tasks: list[str] | None
    temperature: NonNegativeFloat


class Teacher(Server):
    """The model whose log-probs of the policy's own tokens are distilled into it."""

    name: Annotated[str | None, mark.LocalPath, mark.StillUsed]  # type: ignore[assignment]
    base_url: Annotated[str, Field(pattern=r"^https?://")] | None  # type: ignore[assignment]
    weight: NonNegativeFloat
    reward_weight: NonNegativeFloat

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not (self.weight or self.reward_weight):
            raise ValueError(
                "weight and reward_weight are both 0, which leaves nothing to train on"
            )
        return self


class LanguageConfig(Config):
    """The whole config of a run that trains a language model."""

    task: Literal["language"]
    data: LanguageData
    model: PolicyModel
    reward: Annotated[Functions, mark.FreeOnEvaluate, mark.FreeOnBranch]
    completions: Annotated[Completions, mark.Incidental]
    sampling: Decoding
    chat: Annotated[Chat, mark.FreeOnPredict]
    environment: Annotated[EnvironmentSettings, mark.FreeOnPredict, mark.FreeOnBranch, _IF_ONE_TURN]
    lora: Annotated[Lora, _IF_NO_LORA, _IF_ADAPTER]
    execution: Execution
    sft: Annotated[Sft, _IF_NO_SFT]
    judge: Annotated[Judge, mark.FreeOnEvaluate, mark.FreeOnBranch, _IF_NO_JUDGE]
    teacher: Annotated[Teacher, mark.FreeOnBranch, _IF_NO_TEACHER]
    media: Annotated[Media, mark.FreeOnPredict]
    segmenter: Annotated[Segmenter, _IF_NO_MASKS]
    tune_mm_llm: bool
    tune_mm_mlp: bool
    tune_mm_vision: bool

    @property
    def loads_adapter(self) -> bool:
        """Whether the LoRA adapter is the one in `init_from`, and not a new one."""
        adapters = Path(self.init_from).glob("**/adapter_config.json") if self.init_from else []
        return self.lora.r > 0 and any(adapters)

    @property
    def trained_parts(self) -> list[str]:
        """The parts of the model that train, out of `llm`, `mlp` and `vision`."""
        return [part for part in ("llm", "mlp", "vision") if getattr(self, f"tune_mm_{part}")]

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if self.grpo.mode != "online":
            raise ValueError("a language model samples for itself, so it needs grpo.mode=online")
        if "judge" in self.reward.functions and not (self.judge.name and self.judge.base_url):
            raise ValueError("the judge needs judge.name and judge.base_url")
        if "teacher" in self.reward.functions and not self.teacher.name:
            raise ValueError("the reward `teacher` needs teacher.name")
        if self.chat.wrap_text and self.chat.prerendered:
            raise ValueError("chat.wrap_text and chat.prerendered exclude each other")
        if self.chat.prerendered and self.environment.has_episodes:
            raise ValueError("an episode's prompt is messages, so it excludes chat.prerendered")
        if not self.trained_parts:
            raise ValueError("tune_mm_llm, tune_mm_mlp and tune_mm_vision are all off")
        if self.trainer.strategy == "deepspeed" and self.model.dtype == "float16":
            raise ValueError("trainer=deepspeed takes model.dtype=bfloat16 or float32")
        if self.model.quantization and not self.lora.r:
            raise ValueError("model.quantization=nf4 freezes the base, so it excludes lora.r=0")
        if self.model.quantization and self.trainer.strategy in ("fsdp", "deepspeed"):
            raise ValueError(
                f"trainer={self.trainer.strategy} can't shard model.quantization=nf4's weights. "
                "Use trainer=ddp"
            )
        if self.judge.low >= self.judge.high:
            raise ValueError("judge.low must be below judge.high")
        return self

    @model_validator(mode="after")
    def _check_vllm_can_sample(self) -> Self:
        sampling = self.sampling
        refused = {
            "model.quantization=nf4": self.model.quantization,
            "a sampling.temperature outside 0.01 to 2": not 0.01 <= sampling.temperature <= 2,
            "an eval.temperature outside 0.01 to 2": not 0.01 <= self.eval_temperature <= 2,
            "a sampling.presence_penalty beyond 2": abs(sampling.presence_penalty) > 2,
            "a sampling.frequency_penalty beyond 2": abs(sampling.frequency_penalty) > 2,
        }
        if self.sampler.name == "vllm" and any(refused.values()):
            raise ValueError(f"sampler=vllm can't sample with {next(filter(refused.get, refused))}")
        return self

"""The types and ranges of the settings that every recipe shares. Their defaults are in conf/."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lever_grpo.config import markers as mark
from lever_grpo.config.algorithm import (
    MAX_SAMPLES,
    Advantage,
    ClipConfig,
    Curriculum,
    Grpo,
    KLConfig,
    LossConfig,
    Off,
    Schedule,
)
from lever_grpo.config.devices import Devices
from lever_grpo.config.doctor import DoctorSettings
from lever_grpo.config.sampler import SamplerConfig
from lever_grpo.config.section import Section

Sources = str | Annotated[list[str], Field(min_length=1)]  # files, folders or data sets
Target = dict[str, Any]  # a class under `_target_`, and its arguments
Dtype = Literal["auto", "float32", "bfloat16", "float16", "bf16-mixed"]

_IF_NO_CLIP = mark.Unused(
    lambda config: config.loss.name in ("cispo", "sapo"),
    "this loss has its own bounds, such as loss.max_ratio",
)
_IF_NOT_SAMPLED = mark.Unused(lambda config: not config.eval.samples, "eval.samples is 0")
_IF_NONE_KEPT = mark.Unused(
    lambda config: not config.checkpoint.every_steps, "checkpoint.every_steps is null"
)
_IF_NO_DOCTOR = mark.Unused(lambda config: not config.doctor.enabled, "doctor.enabled=false")
_IF_NO_GRPO = mark.Skipped(lambda config: config.grpo.skipped, "GRPO is skipped")


class LocalModel(Section):
    """A `transformers` model that runs in this process."""

    kind: Literal["local"]
    name: Annotated[str, mark.LocalPath]
    dtype: Dtype
    trust_remote_code: bool


class Server(Section):
    """The address of an OpenAI-compatible server, its model, and the limits on requests to it."""

    name: str
    base_url: Annotated[str, Field(pattern=r"^https?://"), mark.FreeOnResume, mark.MayHoldSecret]
    api_key_env: Annotated[str | None, mark.FreeOnResume]
    concurrency: Annotated[PositiveInt, mark.FreeOnResume]
    timeout: Annotated[PositiveFloat, mark.FreeOnResume]
    retries: Annotated[NonNegativeInt, mark.FreeOnResume]
    outage_timeout: Annotated[NonNegativeFloat, mark.FreeOnResume] = 600.0


class EndpointModel(Server):
    """A selector's reader that runs behind an OpenAI-compatible server."""

    kind: Literal["endpoint"]
    api: Literal["completions", "chat"]


class LocalLogger(Section):
    """No experiment tracker: metrics stay in the run folder, in any further format named."""

    kind: Literal["none", "tensorboard", "csv"]


class Wandb(Section):
    """The settings of a Weights & Biases run."""

    kind: Literal["wandb"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    entity: str | None
    name: str | None
    group: str | None
    tags: list[str]
    offline: bool
    examples: NonNegativeInt


LoggerConfig = Annotated[Wandb | LocalLogger, Field(discriminator="kind")]


class Data(Section):
    """Where the rows come from, which of their columns are read, and how they are split."""

    # Files may move, or be read in another encoding, when a run is resumed. Their content is
    # checked against the run's fingerprint.
    train: Annotated[Sources | None, mark.LocalPath, mark.FreeOnResume]
    val: Annotated[Sources | None, mark.LocalPath, mark.FreeOnResume]
    test: Annotated[Sources | None, mark.LocalPath, mark.FreeOnResume, mark.FreeOnEvaluate]
    input_column: Annotated[str | None, mark.FreeOnPredict]
    prompt_columns: Annotated[list[str] | None, mark.FreeOnPredict]
    target_column: Annotated[str | None, mark.FreeOnEvaluate]
    task_column: Annotated[str | None, mark.FreeOnEvaluate]
    media_root: Annotated[str | None, mark.LocalPath, mark.FreeOnResume, mark.FreeOnPredict]
    max_train: PositiveInt | None
    max_val: PositiveInt | None
    max_test: Annotated[PositiveInt | Literal["auto"] | None, mark.FreeOnEvaluate]
    max_split_test: PositiveInt
    encoding: Annotated[str | None, mark.FreeOnResume, mark.FreeOnPredict]
    skip_bad_rows: Annotated[bool, mark.FreeOnPredict]
    on_omission: Annotated[Literal["stop", "warn"], mark.FreeOnPredict, mark.Incidental]
    seed: NonNegativeInt

    def test_limit(self, is_given: bool) -> int | None:
        """Return the most test rows to score, of a given split or of one that is split off."""
        if self.max_test != "auto":
            return self.max_test
        return None if is_given else self.max_split_test


class TaskMix(Section):
    """One task's share of each batch, and its weight in the loss."""

    share: PositiveFloat = 1.0
    weight: NonNegativeFloat = 1.0


class Sampling(Section):
    """The sampling settings that every policy has."""

    temperature: PositiveFloat


class Evaluation(Section):
    """Evaluation by sampling, beside the greedy one."""

    samples: Annotated[int, Field(ge=0, le=MAX_SAMPLES)]
    temperature: Annotated[PositiveFloat | None, _IF_NOT_SAMPLED]


class Optimizer(Section):
    """The AdamW settings that both stages share."""

    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat | None
    steps_unused: bool
    micro_batch_size: Annotated[PositiveInt | None, mark.FreeOnResume]


class Checkpoint(Section):
    """How often a checkpoint is saved, and the metric that picks a stage's best weights."""

    metric: Annotated[str, mark.FreeOnBranch]
    mode: Annotated[Literal["auto", "max", "min"], mark.FreeOnBranch]
    confidence: Annotated[float, Field(ge=0, lt=1), mark.GrpoOnly]
    every_steps: Annotated[PositiveInt | None, mark.Incidental]
    keep: Annotated[PositiveInt | None, mark.Incidental, _IF_NONE_KEPT]
    every_seconds: Annotated[NonNegativeFloat, mark.Incidental]
    shard_above_gb: Annotated[NonNegativeFloat, mark.Incidental]


class Sweep(Section):
    """The sweep that a run belongs to, its arms, and how they are compared."""

    name: str | None
    arm: str | None
    arms: dict[str, str]
    parts: dict[str, str]
    margin: Annotated[PositiveFloat, mark.SameSweep]
    max_seeds: Annotated[Annotated[int, Field(ge=3, le=1000)] | None, mark.SameSweep]
    baseline: Annotated[str | None, mark.SameSweep]
    metric: Annotated[str | None, mark.SameSweep]
    split: Annotated[Literal["val", "test"] | None, mark.SameSweep]
    tune: Annotated[list[str], mark.SameSweep]


class Config(Section):
    """The settings that every recipe has. A recipe's subclass adds its own sections."""

    task: str
    seed: Annotated[int, Field(ge=0, lt=2**32), mark.SameSweep, mark.FreeOnBranch]
    resume: Annotated[str | None, mark.Incidental]
    init_from: Annotated[str | None, mark.LocalPath]
    branch_from: Annotated[str | None, mark.LocalPath, mark.FreeOnBranch]
    step: Annotated[PositiveInt | Literal["last"] | None, mark.FreeOnBranch, mark.FreeOnPredict]
    overwrite: Annotated[bool, mark.PerMachine, mark.FreeOnPredict]
    migrated_from: Literal["0.1"] | None
    cache_dir: Annotated[str, mark.PerMachine, mark.FreeOnPredict]
    data: Data
    tasks: Annotated[dict[str, TaskMix], mark.FreeOnBranch]
    sampling: Annotated[Sampling, mark.FreeOnBranch]
    eval: Annotated[Evaluation, mark.FreeOnBranch, mark.FreeOnEvaluate]
    sampler: Annotated[SamplerConfig, mark.FreeOnResume, mark.FreeOnPredict]
    grpo: Annotated[Grpo, mark.GrpoOnly, _IF_NO_GRPO]
    optimizer: Annotated[Optimizer, mark.FreeOnBranch]
    checkpoint: Checkpoint
    doctor: Annotated[DoctorSettings, mark.Incidental, _IF_NO_DOCTOR]
    sweep: Annotated[Sweep, mark.Incidental]
    method: Annotated[str | None, mark.GrpoOnly, _IF_NO_GRPO]
    loss: Annotated[LossConfig, mark.MayHoldSecret, mark.GrpoOnly, _IF_NO_GRPO]
    advantage: Annotated[Advantage, mark.MayHoldSecret, mark.GrpoOnly, _IF_NO_GRPO]
    clip: Annotated[
        ClipConfig | Off, Field(discriminator="name"), mark.GrpoOnly, _IF_NO_GRPO, _IF_NO_CLIP
    ]
    kl: Annotated[KLConfig, mark.GrpoOnly, _IF_NO_GRPO]
    lr: Annotated[Schedule, mark.GrpoOnly, _IF_NO_GRPO]
    curriculum: Annotated[Curriculum, mark.GrpoOnly, _IF_NO_GRPO]
    trainer: Annotated[Devices, mark.PerMachine, mark.FreeOnEvaluate]
    logger: Annotated[LoggerConfig, mark.Incidental, mark.SameSweep]
    loggers: Annotated[dict[str, Target], mark.Incidental, mark.SameSweep, mark.MayHoldSecret]
    callbacks: Annotated[dict[str, Target], mark.FreeOnResume, mark.MayHoldSecret]
    profiler: Annotated[Literal["simple", "advanced", "pytorch"] | None, mark.Incidental]

    @model_validator(mode="after")
    def _check_curriculum(self) -> Self:
        is_offline = not self.grpo.skipped and not self.grpo.samples_online
        if self.curriculum.name == "adaptive" and is_offline:
            raise ValueError("curriculum=adaptive follows fresh samples. Set grpo.mode=online")
        return self

    @property
    def eval_temperature(self) -> float:
        """The temperature of evaluation by sampling."""
        return self.eval.temperature or self.sampling.temperature

    @property
    def weighs_stored_groups(self) -> bool:
        """Whether a stage learns from the rewards of stored groups."""
        return self.grpo.mode == "offline" and not self.grpo.skipped

"""Timing TRL's GRPO steps, and searching for its fastest setting on a shape."""

import json
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from own_code import random_reward
from shapes import BETA, Shape
from timed import Recorder, measure
from transformers import AutoConfig

from lever_grpo.models.precision import training_precision

MICRO_BATCHES = {"micro_8": 8, "micro_4": 4, "one_batch": None}  # samples in a forward pass
SAMPLERS = ("generate", "continuous", "vllm")  # the first two are transformers' own
SETTINGS = (*MICRO_BATCHES, *SAMPLERS)
_PAGE_TOKENS = 256  # in a page of the cache of continuous batching
# What our default trains: attention in the language model, and any connector.
ADAPTED = r"(?!.*vis(ion|ual)).*\.[qkvo]_proj|.*(modality_projection\.proj|merger\.mlp\.[02])"


@dataclass(frozen=True)
class TrlRun:
    """One run of TRL on the rows in `folder`: its setting, and how much of it is timed."""

    folder: Path
    shape: Shape
    model: str
    sampler: str
    micro_batch: int
    steps: int
    only: str | None = None  # `sample` or `update` skips the last step's other phase
    limit: float | None = None  # the seconds of that phase after which the run is abandoned

    @property
    def name(self) -> str:
        """The setting, as part of a file name."""
        return f"{self.sampler}_{self.micro_batch}"

    def describe(self) -> str:
        """Name the setting in words."""
        is_whole = self.micro_batch == self.shape.samples
        batches = "one batch" if is_whole else f"micro-batches of {self.micro_batch}"
        samplers = {"continuous": ", continuous batching", "vllm": ", vLLM on the same GPU"}
        return batches + samplers.get(self.sampler, "")


def fastest_setting(
    folder: Path, shape: Shape, model: str, settings: Sequence[str]
) -> tuple[str, int, list[str]]:
    """Return TRL's fastest sampler and micro-batch size among `settings`, and notes on the trials.

    The sampler changes only the sampling and the size only the update, so a trial times just its
    own phase of one step, and ends once it is slower than the best so far. On a GPU, where the
    first step compiles kernels, a warm-up step comes first.
    """
    # TRL refuses continuous batching for vision models.
    can_run = {"generate": True, "continuous": not shape.medium, "vllm": has_vllm()}
    samplers = [name for name in SAMPLERS if name in settings and can_run[name]] or ["generate"]
    limits = [size or shape.samples for name, size in MICRO_BATCHES.items() if name in settings]
    sizes = [*dict.fromkeys(min(size, shape.samples) for size in limits or [8])]
    steps, notes = 1 + torch.cuda.is_available(), []

    def fastest(phase: str, candidates: list[tuple[str, int]]) -> tuple[str, int]:
        best, best_seconds = candidates[0], None
        for candidate in candidates if len(candidates) > 1 else []:
            run = TrlRun(folder, shape, model, *candidate, steps, phase, best_seconds)
            timing = measure(folder / f"trial_{phase}_{run.name}.json", train_with_trl, run)
            label = f"sampling by {run.sampler}" if phase == "sample" else run.describe()
            if timing.status != "finished":
                outcome = f"failed ({timing.error})" if timing.error else "abandoned as slower"
                notes.append(f"{label}: {outcome}")
                continue
            seconds = timing.steps[-1][f"time/{phase}"]
            notes.append(f"{label}: {seconds:.1f} s")
            if best_seconds is None or seconds < best_seconds:
                best, best_seconds = candidate, seconds
        return best

    _, size = fastest("update", [("generate", size) for size in sizes])
    sampler, _ = fastest("sample", [(sampler, size) for sampler in samplers])
    return sampler, size, notes


class _Clock:
    """Times the two phases of TRL's steps, and ends a trial when it is decided."""

    def __init__(self, run: TrlRun, recorder: Recorder) -> None:
        self.run, self.recorder = run, recorder
        self.step_began = self.phase_began = self.sampling_seconds = 0.0
        self.mean_length = 0.0
        self.timer: threading.Timer | None = None

    def begin_step(self) -> None:
        """Start the clock of a step, which includes loading its prompts."""
        self.step_began = synchronised_time()

    def begin_phase(self, phase: str) -> None:
        """Start the clock of `sample` or `update`, and the trial's limit if it applies."""
        self.phase_began = synchronised_time()
        if self._is_on_trial(phase) and self.run.limit:
            self.timer = threading.Timer(self.run.limit, self.recorder.exit, ["abandoned"])
            self.timer.daemon = True
            self.timer.start()

    def end_sampling(self) -> None:
        """Note the time of the sampling, and begin the update."""
        self.sampling_seconds = synchronised_time() - self.phase_began
        if self._is_on_trial("sample"):
            self._record({"time/sample": self.sampling_seconds})
            self.recorder.exit()
        self.begin_phase("update")

    def end_step(self) -> None:
        """Record the step, and begin the next."""
        now = synchronised_time()
        phases = {"time/sample": self.sampling_seconds, "time/update": now - self.phase_began}
        self._record(
            {"time/step": now - self.step_began, "length/mean": self.mean_length, **phases}
        )
        self.begin_step()

    def _record(self, step: dict[str, float]) -> None:
        if self.timer:
            self.timer.cancel()
        self.recorder.add_step(step)

    def _is_on_trial(self, phase: str) -> bool:
        """Return whether this phase of the current step is the one that the run is to time."""
        return self.run.only == phase and len(self.recorder.timing.steps) == self.run.steps - 1


def synchronised_time() -> float:
    """Wait for any GPU, and return the time."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def has_vllm() -> bool:
    """Say whether TRL can sample with vLLM in its own process, which takes a GPU."""
    return torch.cuda.is_available() and find_spec("vllm") is not None


def vllm_settings() -> dict[str, Any]:
    """Return the arguments of `GRPOConfig` under which vLLM sleeps during the update."""
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}


def common_settings(model: str) -> dict[str, Any]:
    """Return the arguments of `GRPOConfig` that TRL gets in every benchmark.

    It has the precision that we would take for this model, and Liger's kernels if they can run.
    """
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    precision = training_precision("auto", device, AutoConfig.from_pretrained(model))
    return {
        "beta": BETA,
        "gradient_checkpointing": False,
        "bf16": precision.update == torch.bfloat16,
        "use_cpu": not on_gpu,
        "use_liger_kernel": on_gpu and find_spec("liger_kernel") is not None,
        "model_init_kwargs": {"dtype": precision.weights},
        "save_strategy": "no",
        "report_to": "none",
    }


def train_with_trl(run: TrlRun, recorder: Recorder) -> None:
    """Train with TRL, and record each step's time, with that of its sampling and its update.

    TRL runs with SDPA and no checkpointing, and saves nothing. Micro-batches accumulate their
    gradients, so that one batch of samples is one optimiser step.
    """
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    shape, clock = run.shape, _Clock(run, recorder)

    class ClockCallback(TrainerCallback):
        """Tells the clock when steps begin and end."""

        def on_train_begin(self, *_: object, **__: object) -> None:
            clock.begin_step()

        def on_step_end(self, *_: object, **__: object) -> None:
            clock.end_step()

    class Trainer(GRPOTrainer):
        """TRL's trainer, with its sampling timed, or replaced in a trial of the update."""

        def _generate(self, *arguments: Any, **options: Any) -> Any:
            clock.begin_phase("sample")
            result = super()._generate(*arguments, **options)
            lengths = list(map(len, result[1]))
            clock.mean_length = sum(lengths) / len(lengths)
            if not shape.ends and set(lengths) != {shape.new_tokens}:
                raise ValueError(f"TRL's completions are not all of {shape.new_tokens} tokens")
            clock.end_sampling()
            return result

        def _generate_single_turn(self, prompt_ids: Any, *arguments: Any, **options: Any) -> Any:
            if run.only != "update":
                return super()._generate_single_turn(prompt_ids, *arguments, **options)
            plain_ids = range(100, 300)  # no tokenizer here has control tokens among these
            return [random.choices(plain_ids, k=shape.new_tokens) for _ in prompt_ids], None, None

    # Continuous batching ignores `min_new_tokens`, so it gets no end token instead.
    is_continuous = run.sampler == "continuous"
    full_length = {"eos_token_id": -1} if is_continuous else {"min_new_tokens": shape.new_tokens}
    vllm: dict[str, Any] = {}
    if run.sampler == "vllm":
        full_length = {"min_tokens": shape.new_tokens}
        vllm = vllm_settings()
    # Left to itself, it would fill half of the memory with a new cache at every step.
    pages = 2 + (shape.prompt_tokens + shape.new_tokens) // _PAGE_TOKENS
    cache = {"num_blocks": shape.samples * pages, "max_requests_per_batch": shape.samples}
    cache["max_batch_tokens"] = shape.samples * shape.prompt_tokens
    settings = GRPOConfig(
        str(run.folder / "trl"),
        max_steps=run.steps,
        per_device_train_batch_size=run.micro_batch,
        gradient_accumulation_steps=shape.samples // run.micro_batch,
        num_generations=shape.group_size,
        max_completion_length=shape.new_tokens,
        generation_kwargs=None if shape.ends else full_length,
        use_transformers_continuous_batching=is_continuous,
        transformers_continuous_batching_config=cache,
        **common_settings(run.model),
        **vllm,
    )
    rows, processor = Dataset.from_list(json.loads((run.folder / "rows.json").read_text())), None
    if shape.medium:
        rows = rows.cast_column("image", Image())
        processor = AutoProcessor.from_pretrained(run.model)
        processor.image_processor.do_image_splitting = False  # one tile, as we have
        processor.tokenizer.padding_side = "left"
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=ADAPTED)
    trainer = Trainer(run.model, random_reward, settings, rows, None, processor, peft_config=lora)
    trainer.add_callback(ClockCallback())
    trainer.train()

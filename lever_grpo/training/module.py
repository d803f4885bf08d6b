"""The LightningModule that both stages build on: an optimiser step, validation and its state."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from lever_grpo.config.schema import TaskMix
from lever_grpo.core.rollouts import Group, Prediction
from lever_grpo.core.steps import Step
from lever_grpo.policies.protocol import Stage, Weights
from lever_grpo.runs.context import RunContext
from lever_grpo.runs.migration.records import trained_moments
from lever_grpo.runtime import ranks
from lever_grpo.strategies.reference import Reference
from lever_grpo.training.accumulation import MicroBatchLoss, accumulate_gradient
from lever_grpo.training.data import StageData
from lever_grpo.training.metrics import Metrics
from lever_grpo.training.plan import Batch


class StageModule(LightningModule):
    """Trains `policy` through one stage. A subclass adds its `data` and its `training_step`.

    Its parameters and its `state_dict` are the trainable weights alone, so that neither a
    checkpoint nor a weight average holds a frozen base model.
    """

    stage: ClassVar[Stage]
    progress_metrics: ClassVar[Sequence[tuple[str, str]]]  # labels and metrics, for the bar
    title: str
    eval_every: int
    peak_lr: float
    max_steps: int | None
    data: StageData
    reference: Reference | None = None
    trainer: Any  # a `StageTrainer`

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        self.automatic_optimization = False  # a step has as many passes as its tokens need
        self.context = context
        self.config = context.config
        self.task = context.task
        self.policy = context.policy
        self.strategy = context.strategy
        self.steps_done = 0
        self._ended_early_of: int | None = None  # the steps of a stage that a callback has ended
        self.is_mid_batch = False  # the weights have moved on a batch that is not done
        self.is_validating = False
        self._saved: Mapping[str, Any] | None = None  # held until the optimiser exists
        self._seconds: Counter[str] = Counter()

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        """Get ready to train, afresh or from a checkpoint. Subclasses then set `data`."""
        self.strategy.begin_stage(self.stage)
        self.eval()  # dropout would put noise into the ratio and the KL
        self._saved = saved
        if saved is None:
            return
        self.load_state_dict(saved["state_dict"])
        self.steps_done = saved["steps_done"]
        self._ended_early_of = saved.get("ended_early_of")
        self.strategy.loss_scale = saved.get("loss_scale", self.strategy.loss_scale)
        memory = saved.get("memory")
        if memory and memory["settings"] == self._memory_settings():
            self.policy.memory.halvings = dict(memory["halvings"][ranks.rank()])

    @property
    def ended_early(self) -> bool:
        """Whether a callback has ended the stage, and it has not been extended since."""
        return self._ended_early_of == self.data.total_steps

    @property
    def finished(self) -> bool:
        """Whether the stage has made all its steps, or has been ended by a callback."""
        return self.ended_early or self.steps_done >= self.data.total_steps

    def has_passed(self, every: int) -> bool:
        """Say whether a batch has just ended, of whose steps one is a multiple of `every`."""
        return not self.is_mid_batch and self.steps_done % every < self.data.repeats

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.strategy.new_optimizer()

    def learning_rate(self, step: int) -> float:
        """Return the rate of the optimiser step that follows this many."""
        return self.peak_lr

    def optimize(self, groups: Sequence[Group], compute_loss: MicroBatchLoss) -> Metrics:
        """Make one optimiser step on groups that every rank holds, and return its metrics."""
        with self.timed("update"):
            for loss_scale in self.strategy.loss_scales(self.steps_done):
                totals = accumulate_gradient(self, self.context, groups, compute_loss, loss_scale)
                self.is_mid_batch = True
                grad_norm = self.strategy.step()
                if math.isfinite(grad_norm):
                    break
        return {**totals, "grad_norm": grad_norm, "lr": self.strategy.lr}

    def end_step(
        self, groups: Sequence[Group], metrics: Metrics, advantages: Sequence[Tensor] = ()
    ) -> dict[str, Any]:
        """Count and log an optimiser step, and return what callbacks get as its `outputs`."""
        reuses_groups = self.steps_done % self.data.repeats > 0
        self.steps_done += 1
        self.is_mid_batch = self.steps_done % self.data.repeats > 0
        self.trainer.count_steps(self.steps_done)
        next_rate = self.learning_rate(self.steps_done)
        if next_rate != self.learning_rate(self.steps_done - 1):  # else a callback's rate stays
            self.strategy.lr = next_rate
        metrics = {**metrics, **self._seconds, "time/step": time.perf_counter() - self._step_began}
        self.log_metrics(metrics)
        position = self.stage, self.title, self.steps_done
        step = Step(*position, groups, metrics, advantages, reuses_groups)
        return {"steps": [step], "loss": torch.tensor(metrics.get("loss") or 0.0)}

    def validation_step(self, batch: Batch) -> list[Prediction]:  # type: ignore[override]
        """Answer the validation examples. `BestWeights` gets the scored predictions."""
        predictions = self.context.predict(batch.examples)
        scores = self.task.summarise(predictions)
        self.log_metrics({f"val/{name}": value for name, value in scores.items()})
        return predictions

    def log_metrics(self, metrics: Mapping[str, float | None]) -> None:
        """Let the user's callbacks monitor these metrics. Loggers get them from `RunLog`.

        `log_dict` takes about as long as a selector's whole step, so it waits for a reader.
        """
        if self.trainer.user_callbacks:
            present = {name: float(x) for name, x in metrics.items() if x is not None}
            self.log_dict(present, logger=False)

    def log(self, *arguments: Any, **options: Any) -> None:
        """Log as Lightning does, weighing all batches alike, since it can't find their size."""
        options["batch_size"] = options.get("batch_size") or 1
        super().log(*arguments, **options)

    def task_weights(self, groups: Sequence[Group]) -> Tensor:
        """Return the configured weight of each rollout's task, [rows]."""
        tasks = [group.example.task for group in groups for _ in group.rollouts]
        return torch.tensor([self.config.tasks.get(task, TaskMix()).weight for task in tasks])

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time spent inside to this step's metric `time/PHASE`, and to the profiler."""
        began = time.perf_counter()
        with self.trainer.profiler.profile(phase) if self._trainer else contextlib.nullcontext():
            yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - began  # type: ignore[assignment]

    def configure_model(self) -> None:
        """Do nothing. Lightning's FSDP needs this hook, but the policy is sharded already."""

    def setup(self, stage: str) -> None:
        if self._saved is not None:
            self.trainer.restore_callbacks(self._saved)

    def on_fit_start(self) -> None:
        self.strategy.lr = self.learning_rate(self.steps_done)

    def on_train_start(self) -> None:
        if self._saved is not None:
            self.strategy.restore_optimizer(
                trained_moments(self._saved, self.policy.trainable_state_dict())
            )
        self.drop_checkpoint()

    def on_train_batch_start(self, *_: Any) -> None:
        self._seconds.clear()
        self._step_began = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        """Have Lightning validate now if `eval_every` steps have passed, or the stage is ending."""
        self._note_early_end()
        is_due = self.finished or self.has_passed(self.eval_every)
        self.trainer.limit_val_batches = int(is_due and bool(self.data.val))

    def on_validation_epoch_start(self) -> None:
        self.is_validating = True
        self._resend_weights()

    def on_validation_epoch_end(self) -> None:
        self.is_validating = False
        self._resend_weights()

    def _resend_weights(self) -> None:
        """Have the sampler take the weights again, since a callback may have just swapped them."""
        if self.trainer.user_callbacks:
            self.context.sampler.weights_version = None

    def on_validation_end(self) -> None:
        self._note_early_end()

    def _note_early_end(self) -> None:
        if self.trainer.is_stopping() and not self.finished:
            self._ended_early_of = self.data.total_steps

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["optimizer"] = self.strategy.optimizer_state()
        checkpoint["loss_scale"] = self.strategy.loss_scale
        checkpoint["memory"] = {
            "settings": self._memory_settings(),
            "halvings": ranks.all_gather(self.policy.memory.halvings),
        }
        checkpoint["ended_early_of"] = self._ended_early_of

    def drop_checkpoint(self) -> None:
        """Free the checkpoint that `prepare` was given, whose optimiser may be large."""
        self._saved = None

    def named_parameters(self, prefix: str = "", recurse: bool = True, *_: Any, **__: Any) -> Any:
        return iter(self.policy.trainable_state_dict().items() if recurse else ())

    def named_buffers(self, *_: Any, **__: Any) -> Any:
        return iter(())

    def state_dict(self, *_: Any, **__: Any) -> Weights:  # type: ignore[override]
        return self.strategy.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self.strategy.load_state_dict(state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Return a module of copies of the parameters, which is what weight averaging needs."""
        root = nn.Module()
        for name, weight in self.named_parameters():
            *path, leaf = name.split(".")
            owner = root
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, nn.Parameter(weight.detach().clone(), False))
        return root

    def _memory_settings(self) -> list[float | None]:
        """Return what has to be unchanged for a resumed run to keep its shrunken batches."""
        size = self.config.optimizer.micro_batch_size
        return [self.policy.memory.budget, size, ranks.world_size()]

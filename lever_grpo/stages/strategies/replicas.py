"""One process, or DDP: every rank holds the whole policy and the whole optimiser."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch.optim import Optimizer

from lever_grpo.config.schema import Config
from lever_grpo.policies.placement import Placement
from lever_grpo.policies.protocol import Policy
from lever_grpo.stages.devices import accelerator, environment


class Replicas(Placement):
    """An optimiser's state is stored whole, so any strategy can resume any other's run."""

    trainer: Trainer  # the present stage's

    def __init__(self, policy: Policy[Any], config: Config) -> None:
        self.policy, self.settings = policy, config.trainer
        self.max_grad_norm = config.optimizer.max_grad_norm
        self.device = next(policy.parameters()).device
        policy.placement = self

    def fit(self, module: LightningModule, callback: Callback) -> None:
        self.trainer = Trainer(
            accelerator=accelerator(self.settings),
            devices=self.settings.devices,
            num_nodes=self.settings.num_nodes,
            plugins=[environment(self.settings)],
            callbacks=[callback],
            max_epochs=1,  # the stage's plan holds all of its epochs
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **self._lightning_settings(),
        )
        try:
            self.trainer.fit(module)
        except SystemExit as end:  # Lightning's answer to Ctrl-C, which would hide what happened
            if isinstance(end.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        # Lightning's objects refer to each other, and would hold these through the next stage.
        self._optimizer.state.clear()
        self.trainer.callbacks.remove(callback)  # type: ignore[attr-defined]
        module.trainer = None  # type: ignore[assignment]
        self._after_fit()

    def passing(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around each forward and backward pass of a step. DDP need reduce only in the last."""
        strategy = self.trainer.strategy
        if is_last or type(strategy) is not DDPStrategy:
            return nullcontext()
        return strategy.block_backward_sync()

    def step(self, lr: float) -> float:
        """Apply the gradient and clear it. Gives its norm before clipping."""
        limit = self.max_grad_norm or torch.inf
        norm = self.read(torch.nn.utils.clip_grad_norm_(self.policy.trainable(), limit))
        self._optimizer.param_groups[0]["lr"] = lr
        if norm.isfinite():  # one such step would ruin the weights and Adam's moments for good
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    def optimizer_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def restore_optimizer(self, saved: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": saved["state"]})

    def release(self) -> None:
        """Leave the first rank an ordinary policy to export. There is no training after this."""

    @property
    def _optimizer(self) -> Optimizer:
        return self.trainer.optimizers[0]

    def _lightning_settings(self) -> dict[str, Any]:
        if self.settings.strategy == "single":
            return {}
        # A step need not reach every weight, and no buffer ever changes.
        return {"strategy": DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)}

    def _after_fit(self) -> None:
        self.policy.to(self.device)  # Lightning leaves it on the CPU

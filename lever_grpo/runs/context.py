"""The parts of a run that training, evaluation and the doctor all work with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from lever_grpo.config.schema import Config
from lever_grpo.core.rollouts import Prediction
from lever_grpo.core.seeds import SeededGlobals
from lever_grpo.engine.protocol import Sampler
from lever_grpo.episodes.runner import Runner
from lever_grpo.errors import Unscorable
from lever_grpo.policies.protocol import Policy
from lever_grpo.runtime import ranks
from lever_grpo.runtime.ranks import Item, Result
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.tasks.protocol import Task
from lever_grpo.tasks.sampled_scores import with_sampled_scores


@dataclass
class RunContext:
    """A run's config and task, with its two sides: the runner samples, the strategy trains."""

    config: Config
    task: Task[Any]
    runner: Runner[Any]
    strategy: TrainStrategy

    @property
    def policy(self) -> Policy[Any]:
        """The network that is being trained."""
        return self.strategy.policy

    @property
    def sampler(self) -> Sampler[Any]:
        """What the runner samples with."""
        return self.runner.sampler

    @property
    def temperature(self) -> float:
        """The temperature that rollouts are sampled at, and so their log-probs computed at."""
        return self.sampler.temperature

    @contextmanager
    def with_present_weights(self) -> Iterator[None]:
        """Let the sampler have the policy's present weights within the block.

        A sampler that runs the policy needs it whole, so that each rank can sample alone.
        """
        sampler, strategy = self.sampler, self.strategy
        with nullcontext() if sampler.has_own_weights else strategy.unsharded():
            if sampler.weights_version != strategy.weights_version:
                weights = self.policy.sampler_state_dict()
                whole = ((name, strategy.read(weight)) for name, weight in weights.items())
                sampler.update_weights(whole, strategy.weights_version)
            yield

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Make the sampler ready for requests within the block. Every rank calls it."""
        with self.with_present_weights(), self.sampler.awake():
            yield

    def split_sampling(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Deal work that samples to the ranks that can, and give every rank all the results."""
        return ranks.split(work, items, self.sampler.sampling_ranks)

    def predict(self, examples: Sequence[Any], name: str = "policy") -> list[Prediction]:
        """Evaluate the baseline with this name, or else the policy. Ranks share the examples."""
        predictor = self.task.baselines().get(name) or self._evaluate
        for_training = self.sampler.take_throughput()
        with self.sampling(), SeededGlobals("evaluation"):
            predictions = self.split_sampling(predictor, examples)
        self.sampler.throughput = for_training
        if not any(prediction.scores for prediction in predictions):
            raise Unscorable(f"None of the {len(predictions)} held-out examples could be scored.")
        return predictions

    def _evaluate(self, examples: Sequence[Any]) -> list[Prediction]:
        predictions = self.task.evaluate(self.policy, self.runner, examples)
        if not self.config.eval.samples:
            return predictions
        return with_sampled_scores(predictions, examples, self.task, self.runner, self.config)

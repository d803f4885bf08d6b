"""The task of selecting from Lever-Plus files, with no text and no reader."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lever_grpo.config.selector import SelectorConfig
from lever_grpo.core.rollouts import Group, GroupedRollouts, Prediction, RewardResult
from lever_grpo.core.seeds import digest
from lever_grpo.data.splits import held_out_size
from lever_grpo.episodes.runner import Runner
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Policy
from lever_grpo.runtime import console
from lever_grpo.selector.bank import Bank, Query
from lever_grpo.selector.data.group_file import GroupFile
from lever_grpo.selector.rewards import Reward, reward_identity
from lever_grpo.tasks.protocol import Predictor, Task


class StoredTask(Task[Query]):
    """Queries with stored selections and rewards, divided into the three splits.

    Only stored selections have a reward, so a policy is scored by how it weighs those.
    """

    brings_groups = True
    scored_by = (
        "expected stored rewards: each held-out query's stored selections, "
        "weighted by the policy's probabilities"
    )

    def __init__(self, config: SelectorConfig, bank: Bank, reward: Reward) -> None:
        data, file = config.data, GroupFile(config.data)
        self.config, self.bank, self._document = config, bank, digest(file.document)
        self.groups: dict[int, Group] = {}
        self.accuracies: dict[int, list[float]] = {}
        for stored in file.groups(len(bank), config.selector.shots):
            pool = torch.tensor(stored.pool)
            query = Query(id=stored.query, features=bank.features[stored.query], pool=pool)
            self.groups[query.id] = stored.to_group(query, reward)
            evidence = [selection.evidence or {} for selection in stored.selections]
            self.accuracies[query.id] = [e.get("accuracy", e.get("correct", 0)) for e in evidence]

        order = sorted(self.groups, key=lambda i: digest(data.seed, i))
        queries: list = [self.groups[i].example for i in order]
        tests = held_out_size("test", len(queries), data.test_limit(is_given=False), file.path)
        vals = held_out_size("val", len(queries) - tests, data.max_val, file.path)
        self.test, self.val = queries[:tests], queries[tests : tests + vals]
        self.train = queries[tests + vals :][: data.max_train]
        console.say(f"Holding out {vals} validation and {tests} test queries (data.seed decides).")
        ids = [[query.id for query in split] for split in (self.train, self.val, self.test)]
        self.fingerprint = digest(file.document, bank.keys(), ids)[:16]

    def compute_rewards(
        self, examples: Sequence[Query], rollouts: GroupedRollouts, seeds: Sequence[int] = ()
    ) -> list[list[RewardResult]]:
        raise UserError("Without text there is no reader to judge new selections.")

    def graders(self) -> dict[str, object]:
        reward = reward_identity(self.config.reward), self.config.data.rescale_scores
        return {"accuracy": None, "reward": reward, "expected_stored_reward": reward}

    def rows_hash(self, examples: Sequence[Query]) -> str:
        return digest(self._document, [query.id for query in examples])[:16]

    def stored_groups(self) -> list[Group]:
        return [self.groups[query.id] for query in self.train]

    def evaluate(
        self, policy: Policy[Query], runner: Runner[Query], examples: Sequence[Query]
    ) -> list[Prediction]:
        @torch.no_grad()
        def log_probs(query: Query) -> Tensor:
            rollouts = [self.groups[query.id].rollouts]
            output = policy.compute_logprobs([query], rollouts, runner.sampler.temperature)
            return output.log_probs.where(output.loss_mask, 0).sum(-1).cpu()

        return [self._predict(query, log_probs(query)) for query in examples]

    def baselines(self) -> Mapping[str, Predictor[Query]]:
        def uniform(query: Query) -> Tensor:
            return torch.zeros(len(self.groups[query.id].rollouts))

        def most_similar(query: Query) -> Tensor:
            picks = [list(rollout.actions) for rollout in self.groups[query.id].rollouts]
            vectors, target = self.bank.vectors, query.features[0]
            similarity = torch.stack([(vectors[ids] @ target).mean() for ids in picks])
            return (similarity == similarity.max()).log()

        return {
            "random": lambda queries: [self._predict(q, uniform(q)) for q in queries],
            "similarity": lambda queries: [self._predict(q, most_similar(q)) for q in queries],
        }

    def _predict(self, query: Query, logits: Tensor) -> Prediction:
        """Return a prediction with the expected reward over a query's stored selections.

        They are weighted by the softmax of `logits`, [selections]. The picks are the likeliest's.
        """
        group = self.groups[query.id]
        rewards = torch.tensor([torch.nan if r is None else r for r in group.rewards])
        weights = logits.masked_fill(rewards.isnan(), -torch.inf).softmax(-1)
        reward = float(weights @ rewards.nan_to_num())
        accuracy = float(weights @ torch.tensor(self.accuracies[query.id], dtype=weights.dtype))
        scores = {"reward": reward, "accuracy": accuracy, "expected_stored_reward": reward}
        picks = list(group.rollouts[int(logits.argmax())].actions)
        details = {"input": query.id, "output": picks[::-1]}
        scores = scores if weights.isfinite().all() else {}
        return Prediction(query.id, query.task, picks, scores, details)

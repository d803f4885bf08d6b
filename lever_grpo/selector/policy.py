"""The selector as a policy. Its actions are ids in the bank, the most useful first."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.algorithm import entropy
from lever_grpo.config.selector import Selector
from lever_grpo.core.rollouts import GroupedRollouts
from lever_grpo.policies.protocol import Policy, PolicyOutput, Stage, Weights, padded_loss_mask
from lever_grpo.selector import export
from lever_grpo.selector.bank import Bank, Query
from lever_grpo.selector.network import PointerNetwork, PointerOutput


class SelectorPolicy(Policy[Query]):
    """A pointer network over a bank of demonstrations, which gives the log-probs of picks."""

    sequence_ratio = "sequence_sum"
    candidates: Tensor  # [bank, 2, dim]: each row's embedding, and its answer's code

    def __init__(self, bank: Bank, settings: Selector) -> None:
        super().__init__()
        self.bank = bank
        self.settings = settings
        self.max_actions = settings.shots
        codes = bank.answer_codes * settings.use_answers
        self.network = PointerNetwork(
            bank.features, settings.width, settings.layers, bool(codes.any())
        )
        candidates = torch.stack([bank.vectors, codes[bank.answer_ids]], dim=1)
        self.register_buffer("candidates", candidates, persistent=False)

    def compute_logprobs(
        self, examples: Sequence[Query], rollouts: GroupedRollouts, temperature: float
    ) -> PolicyOutput:
        search, pools = self.search(examples)
        bank_ids = _padded_picks(rollouts).to(pools.device)  # [queries, rollouts, picks]
        is_pick = bank_ids >= 0
        picks = (bank_ids[..., None] == pools[:, None, None]).byte().argmax(-1)  # within the pool
        is_row = is_pick[..., 0]  # [queries, rollouts]
        logits = search.logits(picks[..., :-1]).where(is_pick[..., None], 0)[is_row]
        all_log_probs = (logits / temperature).log_softmax(-1)  # [rows, picks, candidates]
        log_probs = all_log_probs.gather(-1, picks[is_row][..., None])[..., 0]
        loss_mask = padded_loss_mask(rollouts).to(pools.device)
        return PolicyOutput(log_probs, loss_mask, entropy(all_log_probs), all_log_probs)

    def search(self, queries: Sequence[Query]) -> tuple[PointerOutput, Tensor]:
        """Run the network once for each query, over its pool of candidates.

        The pools come back too, as ids in the bank, [queries, candidates], padded with -1.
        """
        device = self.candidates.device
        features = torch.stack([query.features for query in queries]).to(device)
        pools = pad_sequence([query.pool for query in queries], batch_first=True, padding_value=-1)
        pools = pools.to(device)
        candidates = self.candidates.index_select(0, pools.clamp(min=0).flatten())
        return self.network(features, candidates.unflatten(0, pools.shape), pools >= 0), pools

    def begin_stage(self, stage: Stage) -> None:
        for projection in self.network.backbone():
            projection.requires_grad_(not (stage == "grpo" and self.settings.freeze_backbone))

    def describe_trained(self) -> str:
        is_frozen = not self.network.project.weight.requires_grad
        frozen = "its three projections, the encoder" if is_frozen else "the encoder"
        return f"{super().describe_trained()} of the selector. Frozen: {frozen} and the reader"

    def trainable_state_dict(self) -> Weights:
        return dict([*self.network.named_buffers(), *self.network.named_parameters()])

    def export(self, folder: Path) -> None:
        weights = {name: w.detach().cpu() for name, w in self.trainable_state_dict().items()}
        export.write(folder, weights, self.bank)


def _padded_picks(rollouts: GroupedRollouts) -> Tensor:
    """Return the rollouts' picks as [queries, rollouts, picks], padded with -1."""
    length = max(len(rollout.actions) for group in rollouts for rollout in group)
    ids = np.full((len(rollouts), max(map(len, rollouts)), length), -1)
    for i, group in enumerate(rollouts):
        for j, rollout in enumerate(group):
            ids[i, j, : len(rollout.actions)] = rollout.actions
    return torch.from_numpy(ids)

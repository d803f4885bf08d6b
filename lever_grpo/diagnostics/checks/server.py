"""Checks that a sampler's server has the trainer's model, and gets each update of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lever_grpo.core.rollouts import Rollout
from lever_grpo.diagnostics.evidence import Probe, logprob_tolerance
from lever_grpo.diagnostics.finding import Finding, Findings
from lever_grpo.engine.protocol import first_action_probes
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import ranks

_LEAST_CHANGE = 1e-5  # of the mean log-prob; a smaller one may be lost in float32's rounding
_OWN_SERVER = "Start the server from model.name, or leave sampler.base_url out."


def other_base(context: RunContext, examples: Sequence[Any]) -> Findings:
    """Report a server whose weights on disk, tokenizer or prompt tokens are not the trainer's."""
    with context.sampler.awake():
        difference = ranks.on_rank_zero(lambda: context.sampler.difference(examples))
    if difference:
        cause = "The rollouts would come from another model than the one that is trained."
        evidence = f"The sampler's server differs from the trainer. {difference}"
        yield Finding("server_mismatch", "stop", evidence, cause, _OWN_SERVER)


def server_log_probs(probe: Probe, examples: Sequence[Any]) -> list[Tensor]:
    """Return the server's log-probs of a few first actions, [actions] for each example."""
    with probe.sampler.awake():
        scores = ranks.on_rank_zero(lambda: probe.sampler.score(examples, _scored_rollouts(probe)))
    return list(map(torch.tensor, scores))


def _scored_rollouts(probe: Probe) -> list[list[Rollout]]:
    return list(map(first_action_probes, probe.rollouts))


class ServerWatch:
    """Has the server and the trainer score the same tokens, now and after updates.

    A small update moves log-probs by less than any fixed tolerance. So the server is stale if it
    is nearer to what the trainer said earlier than to what it says now. The earlier scores are kept
    until the trainer has moved clearly further from them than the two sides' rounding differs.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.earlier: Tensor | None = None  # the trainer's, when the server was last seen current
        self.rounding = 0.0

    def check(self) -> Findings:
        """Report a server that has another model, or that has missed an update."""
        trainer = self._trainer_log_probs()
        server = torch.cat(server_log_probs(self.probe, self.probe.examples))
        gap, is_first = _gap(server, trainer), self.earlier is None
        if self.earlier is None:
            self.earlier, self.rounding = trainer, gap
        elif (moved := _gap(trainer, self.earlier)) > max(4 * self.rounding, _LEAST_CHANGE):
            if (followed := _gap(server, self.earlier)) < gap / 2:
                yield _stale_finding(moved, followed)
                return
            if gap < followed / 2:
                self.earlier = trainer
        if (tolerance := logprob_tolerance(self.probe, temperature=1)) < gap < torch.inf:
            evidence = (
                f"On the same tokens, the server's and the trainer's log-probs differ by {gap:.3g} "
                f"for each. Rounding explains {tolerance:.2g} at most."
            )
            yield _other_model_finding(evidence, is_first)

    @torch.no_grad()
    def _trainer_log_probs(self) -> Tensor:
        """Return the trainer's log-probs of the scored rollouts, end to end: [actions]."""
        rollouts = _scored_rollouts(self.probe)
        output = self.probe.strategy.forward(self.probe.examples, rollouts, 1.0)
        log_probs = output.log_probs.flatten().cpu()
        return ranks.on_rank_zero(lambda: log_probs)  # so that all ranks decide alike


def _stale_finding(moved: float, followed: float) -> Finding:
    return Finding(
        "stale_weights",
        "stop",
        f"Updates have moved the trainer's log-probs of a fixed probe by {moved:.2g} for each "
        f"token. The server's are within {followed:.2g} of where they were.",
        "The server takes the new weights without using them, so it samples from an old policy.",
        "Look in its log for weights or adapter modules that it skipped, and check that it sees "
        "the same files in sampler.weights_dir.",
    )


def _other_model_finding(evidence: str, is_first: bool) -> Finding:
    if is_first:
        cause = "The server has another base model, or computes it differently."
        action = f"{_OWN_SERVER} doctor.logprob_gap sets the tolerance."
        return Finding("server_mismatch", "stop", evidence, cause, action, topic="log-probs")
    cause = "They agreed at first, so a part of the updates does not arrive, or is misread."
    action = "Look in the server's log for weights or adapter modules that it skipped."
    return Finding("stale_weights", "stop", evidence, cause, action, topic="partly")


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())

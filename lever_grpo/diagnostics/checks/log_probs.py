"""Checks that the sampler, the trainer and the reference are views of the same policy."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.core.steps import Step
from lever_grpo.diagnostics.evidence import Probe, logprob_tolerance, sampler_log_probs
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings
from lever_grpo.runs.context import RunContext


def wrong_mask(probe: Probe) -> Findings:
    """Report that the trainer's loss mask is not the one that the rollouts carry."""
    mask = probe.output.loss_mask.cpu()
    masks = [torch.tensor(rollout.loss_mask) for rollout in probe.flat_rollouts]
    expected = pad_sequence(masks, batch_first=True)
    if not mask.equal(expected):
        yield Finding(
            "boundary_leak",
            "stop",
            f"The samples have {expected.sum(1).tolist()} actions, and the loss's mask covers "
            f"{mask.sum(1).tolist()}.",
            "The loss counts prompt or padding, or misses a part of the sample.",
            REPORT_IT,
            topic="mask",
        )


def logprob_mismatch(probe: Probe) -> Findings:
    """Report that the sampler's and the trainer's log-probs of the probe differ beyond rounding."""
    if not probe.sampler.reports_policy_log_probs:
        return
    sampled = sampler_log_probs(probe.flat_rollouts)
    computed = probe.output.log_probs[probe.output.loss_mask].cpu()
    gap = _gap(sampled, computed) if sampled.shape == computed.shape else 0
    if logprob_tolerance(probe) < gap < torch.inf:
        again = probe.compute_logprobs(probe.examples).log_probs[probe.output.loss_mask].cpu()
        yield _mismatch_finding(probe, gap, is_random=_gap(again, computed) > gap / 10)


def logprob_drift(context: RunContext, step: Step) -> Findings:
    """Report that the sampler's and the trainer's log-probs in a step differ beyond rounding."""
    is_stale = context.config.sampler.max_staleness and step.metrics.get("staleness")
    if is_stale or not context.sampler.reports_policy_log_probs:
        return
    if logprob_tolerance(context) < (gap := step.metrics.get("logprob_gap") or 0) < torch.inf:
        yield _mismatch_finding(context, gap, is_random=False)


def _mismatch_finding(context: RunContext, gap: float, is_random: bool) -> Finding:
    """Build the finding for a gap. `is_random` says that two of the trainer's passes differ too."""
    return Finding(
        "logprob_mismatch",
        "stop",
        f"The sampler's and the trainer's log-probs differ by {gap:.3g} for each action. Rounding "
        f"explains {logprob_tolerance(context):.2g} at most.",
        "Two scoring passes differ too, so dropout is on."
        if is_random
        else "Other tokens are scored than were sampled, or at another temperature.",
        f"{REPORT_IT} doctor.logprob_gap sets the tolerance.",
    )


def reference_differs(probe: Probe) -> Findings:
    """Report that the reference is not equal to the policy, before GRPO's first step."""
    output = probe.output
    if output.reference_log_probs is None or output.kl is None:
        return
    gap = _gap(output.reference_log_probs[output.loss_mask], output.log_probs[output.loss_mask])
    if gap > logprob_tolerance(probe) / 10:  # the same weights through the same code round alike
        yield Finding(
            "reference_mismatch",
            "stop",
            f"Before any GRPO step, the KL is {output.kl[output.loss_mask].mean():.3g} and the "
            f"reference's log-probs are {gap:.3g} from the policy's. Both should be 0.",
            "The reference was taken before pretraining, so the KL term would undo that stage.",
            REPORT_IT,
        )


def reference_moved(probe: Probe) -> Findings:
    """Report that the reference's log-probs of the probe have changed since the stage began.

    `probe.output` has to hold those from the stage's beginning.
    """
    then, mask = probe.output.reference_log_probs, probe.output.loss_mask
    if then is None or (now := probe.compute_logprobs(probe.examples).reference_log_probs) is None:
        return
    if (gap := _gap(then[mask], now[mask])) > logprob_tolerance(probe) / 10:
        yield Finding(
            "reference_mismatch",
            "stop",
            f"The reference's log-probs of a fixed probe have moved by {gap:.3g} for each action.",
            "It shares weights with the policy, so the KL term holds nothing back.",
            REPORT_IT,
            topic="moved",
        )


def _gap(first: Tensor, second: Tensor) -> float:
    """Return the mean absolute difference between two tensors of log-probs, each [actions]."""
    return float((first - second).abs().mean())

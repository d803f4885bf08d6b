"""The sampler, the scorer and the reference have to be views of the same policy."""

import torch
from torch import Tensor

from lever_grpo.diagnostics.evidence import Patient, Probe, Step
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings


def wrong_mask(probe: Probe) -> Findings:
    mask = probe.scores.mask.cpu()
    lengths = torch.tensor([len(one.actions) for one in probe.rows])
    if (
        not mask.equal(torch.arange(mask.shape[1]) < lengths[:, None])
        or mask.sum() != lengths.sum()
    ):
        yield Finding(
            "boundary_leak",
            "stop",
            f"The samples have {lengths.tolist()} actions, and the loss's mask covers "
            f"{mask.sum(1).tolist()}.",
            "The loss counts prompt or padding, or misses a part of the sample.",
            REPORT_IT,
            topic="mask",
        )


def logprob_mismatch(probe: Probe) -> Findings:
    sampled = torch.tensor([value for one in probe.rows for value in one.log_probs or ()])
    scored = probe.scores.log_probs[probe.scores.mask].cpu()
    gap = _gap(sampled, scored) if sampled.shape == scored.shape else 0
    if probe.tolerance < gap < torch.inf:
        again = probe.score(probe.examples).log_probs[probe.scores.mask].cpu()
        yield _mismatch(probe, gap, is_random=_gap(again, scored) > gap / 10)


def logprob_drift(patient: Patient, step: Step) -> Findings:
    if patient.tolerance < (gap := step.metrics.get("logprob_gap") or 0) < torch.inf:
        yield _mismatch(patient, gap, is_random=False)


def _mismatch(patient: Patient, gap: float, is_random: bool) -> Finding:
    return Finding(
        "logprob_mismatch",
        "stop",
        f"The sampler's and the scorer's log-probs differ by {gap:.3g} for each action. Rounding "
        f"explains {patient.tolerance:.2g} at most.",
        "Two scoring passes differ too, so dropout is on."
        if is_random
        else "Other tokens are scored than were sampled, or at another temperature.",
        f"{REPORT_IT} doctor.logprob_gap sets the tolerance.",
    )


def reference_differs(probe: Probe) -> Findings:
    """For the moment before GRPO's first step."""
    scores = probe.scores
    if scores.reference is None or scores.kl is None:
        return
    gap = _gap(scores.reference[scores.mask], scores.log_probs[scores.mask])
    if gap > probe.tolerance / 10:  # the same weights through the same code round alike
        yield Finding(
            "reference_mismatch",
            "stop",
            f"Before any GRPO step, the KL is {scores.kl[scores.mask].mean():.3g} and the "
            f"reference's log-probs are {gap:.3g} from the policy's. Both should be 0.",
            "The reference was taken before pretraining, so the KL term would undo that stage.",
            REPORT_IT,
        )


def reference_moved(probe: Probe) -> Findings:
    """`probe.scores` is from when the stage began."""
    then, mask = probe.scores.reference, probe.scores.mask
    if then is None or (now := probe.score(probe.examples).reference) is None:
        return
    if (gap := _gap(then[mask], now[mask])) > probe.tolerance / 10:
        yield Finding(
            "reference_mismatch",
            "stop",
            f"The reference's log-probs of a fixed probe have moved by {gap:.3g} for each action.",
            "It shares weights with the policy, so the KL term holds nothing back.",
            REPORT_IT,
            topic="moved",
        )


def _gap(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().mean())

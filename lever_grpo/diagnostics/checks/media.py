"""The check that an image or a clip reaches the sampler, the policy and the reference."""

from dataclasses import replace

from torch import Tensor

from lever_grpo.diagnostics.checks.server import server_log_probs
from lever_grpo.diagnostics.evidence import Probe, sampler_log_probs
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings

_NO_CHANGE = 1e-7
_CERTAIN = -1e-3  # above this, a log-prob has too few digits left to show a change


def media_ignored(probe: Probe) -> Findings:
    """Report each pass whose log-probs stay the same when an example's pixels are inverted."""
    inverted = list(map(probe.task.other_media, probe.examples))
    if not any(inverted):
        return
    examples = [copy or example for copy, example in zip(inverted, probe.examples, strict=True)]
    if probe.sampler.has_own_weights:  # so its samples need not repeat with their seed
        by_sampler = [server_log_probs(probe, shown) for shown in (probe.examples, examples)]
    else:
        samples = probe.rollouts, Probe.sample(probe, examples, reference=None).rollouts
        by_sampler = [list(map(sampler_log_probs, groups)) for groups in samples]
    if any(rollout.contexts for rollout in probe.flat_rollouts):  # which hold the true pixels
        replies = [[rollout.first_reply() for rollout in group] for group in probe.rollouts]
        probe = replace(probe, rollouts=replies)
    before, after = probe.output, probe.compute_logprobs(examples)
    for i in (i for i, copy in enumerate(inverted) if copy):
        rows = slice(2 * i, 2 * i + 2)  # a probe has two rollouts of each example
        passes = {
            "the sampler": [log_probs[i] for log_probs in by_sampler],
            "the policy": [before.log_probs[rows], after.log_probs[rows]],
        }
        references = before.reference_log_probs, after.reference_log_probs
        if references[0] is not None and references[1] is not None:
            passes["the reference"] = [references[0][rows], references[1][rows]]
        if blind := [name for name, pair in passes.items() if _is_unchanged(*pair)]:
            yield Finding(
                "media_ignored",
                "stop",
                f"With its pixels inverted, training example {probe.examples[i].id} gets the same "
                f"log-probs, to within {_NO_CHANGE:g}, from {' and '.join(blind)}.",
                f"The image or clip never arrives in {len(blind)} of the {len(passes)} passes.",
                REPORT_IT,
            )


def _is_unchanged(before: Tensor, after: Tensor) -> bool:
    """Return whether two tensors of log-probs are equal, though they could have shown a change."""
    comparable = before.shape == after.shape and bool((before < _CERTAIN).any())
    return comparable and bool((before - after).abs().max() <= _NO_CHANGE)

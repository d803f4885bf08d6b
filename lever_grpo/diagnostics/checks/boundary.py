"""The check that a language model's completion starts where its prompt ends, and ends once."""

from collections.abc import Sequence
from itertools import compress, pairwise

from lever_grpo.core.rollouts import Rollout
from lever_grpo.diagnostics.evidence import Probe
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings
from lever_grpo.policies.language.policy import LanguagePolicy, Prompt


def boundary_leak(probe: Probe) -> Findings:
    """Report completions that start with the end of their prompt, or go on after an end token."""
    assert isinstance(probe.policy, LanguagePolicy)
    renderer = probe.policy.renderer
    for i, (prompt, rollouts) in enumerate(zip(probe.examples, probe.rollouts, strict=True)):
        tail = rollouts[0].actions[: _echo_length(prompt, rollouts)]
        has_header = len(tail) > 1 and renderer.decode_completion(tail) != renderer.decode(tail)
        if has_header or (tail and _echoes_only_when_padded(probe, i)):
            yield Finding(
                "boundary_leak",
                "stop",
                f"Every completion of training example {prompt.id} starts with the last "
                f"{len(tail)} tokens of its prompt: {renderer.decode(tail)[-80:]!r}.",
                "Completions are cut from the wrong place, as when the unpadded prompt's length is "
                "used under left padding.",
                REPORT_IT,
            )
    for rollout in probe.flat_rollouts:
        # An end token may close a turn, but the policy has chosen nothing right after it.
        starts, pairs = dict(rollout.contexts), enumerate(pairwise(rollout.loss_mask), start=1)
        is_followed = (all(pair) and place not in starts for place, pair in pairs)
        followed_tokens = compress(rollout.actions, is_followed)
        if early := sum(token in renderer.end_ids for token in followed_tokens):
            yield Finding(
                "boundary_leak",
                "stop",
                f"A completion has {early} end tokens before its last token: "
                f"{renderer.decode(rollout.actions)[-80:]!r}.",
                "Padding is counted as a part of it, or one of the model's end ids is not known.",
                REPORT_IT,
                topic="ends",
            )


def _echo_length(prompt: Prompt, rollouts: Sequence[Rollout]) -> int:
    """Return how many of the prompt's last tokens all of the rollouts start with."""
    longest = min(len(prompt.tokens), *(len(rollout.actions) for rollout in rollouts))
    for count in range(longest, 0, -1):
        if all(rollout.actions[:count] == prompt.tokens[-count:] for rollout in rollouts):
            return count
    return 0


def _echoes_only_when_padded(probe: Probe, i: int) -> bool:
    """Return whether example `i` repeats more of its prompt beside a longer one than alone.

    A model may repeat its prompt, but then it does so whatever else is in the batch.
    """
    prompt = probe.examples[i]
    longest = max(probe.examples, key=lambda example: len(example.tokens))
    batched = _echo_length(
        prompt, Probe.sample(probe, [prompt, longest], reference=None).rollouts[0]
    )
    alone = Probe.sample(probe, [prompt], reference=None).rollouts[0]
    return batched > max(_echo_length(prompt, [rollout]) for rollout in alone)

"""Which path a model takes. The shared one has to agree with the plain one first, in every run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from lever_grpo import console
from lever_grpo.policies.language.chooser import Chooser
from lever_grpo.policies.language.head import Head, TokenScores
from lever_grpo.policies.language.plain_path import PlainPath
from lever_grpo.policies.language.renderer import Tokens
from lever_grpo.policies.language.shared_path import ATTENTION, SharedPath
from lever_grpo.pretrained import has_full_attention

_PROMPTS = [(5, 6, 7, 8, 9, 10), (5, 6, 11)]


class Path(Protocol):
    def score(
        self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]
    ) -> TokenScores: ...

    def generate(self, prompts: Sequence[Tokens], count: int, chooser: Chooser) -> None:
        """Run the model until the chooser is done. Row i belongs to prompt i // count."""


def choose_path(
    model: Any, head: Head, attention: str, exact: bool, probe: Callable[[int], Chooser]
) -> Path:
    """`exact` says that the model computes in float32. `probe` makes a chooser for some rows."""
    plain, own = PlainPath(model, head), model.config._attn_implementation
    if attention != "shared":
        reason: str | None = f"execution.attention={attention}"
    elif not has_full_attention(model):
        reason = "the model has sliding-window or recurrent layers"
    else:
        reason = _disagreement(SharedPath(model, head), plain, probe(2 * len(_PROMPTS)), exact)
    if reason is None:
        console.say("Taking the fast path: each prompt is computed once for its group.")
        return SharedPath(model, head)
    if model.config._attn_implementation != own:
        model.set_attn_implementation(own)
    console.say(f"Taking the plain, slower path: {reason}.")
    return plain


@torch.no_grad()
def _disagreement(
    shared: SharedPath, plain: PlainPath, chooser: Chooser, exact: bool
) -> str | None:
    """Leaves the model with the shared path's attention."""
    own = shared.model.config._attn_implementation
    try:
        shared.model.set_attn_implementation(ATTENTION)
        shared.generate(_PROMPTS, 2, chooser)
        samples = chooser.samples()
        completions = [[one.actions for one in samples[i : i + 2]] for i in (0, 2)]
        scored = shared.score(_PROMPTS, completions).log_probs.cpu()
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, KeyError) as error:
        return f"the model does not run with shared attention ({str(error).splitlines()[0][:100]})"
    shared.model.set_attn_implementation(own)
    truth = plain.score(_PROMPTS, completions).log_probs.cpu()
    shared.model.set_attn_implementation(ATTENTION)
    sampled = torch.tensor([value for one in samples for value in one.log_probs or ()])
    gap = float(torch.stack([scored - truth, sampled - truth]).abs().mean(1).max())
    agrees = gap * shared.head.temperature < (1e-3 if exact else 0.15)
    return None if agrees else f"its log-probs differ by {gap:.2g} under shared attention"

"""Running a sampler for a finished policy, which no doctor watches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lever_grpo.engine.protocol import Request, Sampler, first_action_probes
from lever_grpo.errors import UserError
from lever_grpo.policies.protocol import Policy
from lever_grpo.runtime import ranks


@contextmanager
def serving(sampler: Sampler[Any], policy: Policy[Any], examples: Sequence[Any]) -> Iterator[None]:
    """Run the sampler with the policy's weights. Refuse a server that has another model."""
    with sampler.running():
        sampler.update_weights(policy.sampler_state_dict().items(), 0)
        with sampler.awake():
            if sampler.has_own_weights and examples:
                difference = ranks.on_rank_zero(lambda: _difference(sampler, policy, examples[0]))
                if difference:
                    raise UserError(
                        f"The sampler's server does not have the run's model. {difference}"
                    )
            yield


@torch.no_grad()
def _difference(sampler: Sampler[Any], policy: Policy[Any], example: Any) -> str | None:
    """Say how the server differs from the policy on one example, if it does beyond rounding."""
    if difference := sampler.difference([example]):
        return difference
    [rollouts] = sampler.answer([Request(example, seed=0)])
    probes = [first_action_probes(rollouts)]
    ours = policy.compute_logprobs([example], probes, 1.0).log_probs.flatten().cpu()
    gap = float((torch.tensor(sampler.score([example], probes)) - ours).abs().mean())
    is_rounding = gap <= max(policy.logprob_tolerance, sampler.logprob_tolerance)
    return None if is_rounding else f"Its log-probs differ by {gap:.2g} for each token."

"""Language policies as a run would build them."""

import torch

from lever_grpo.policies.language.policy import Prompt
from lever_grpo.recipes.language import make_runner
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference, logprobs_with_kl
from tests.support.commands import composed

TEXTS = ["buy biga", "fix the old thing, please, and then ship it", "get", "buy biga"]


class Actor:
    """A language policy, with the runner that samples it and the strategy that trains it."""

    def __init__(self, model, *overrides, start=None, device="cpu"):
        config = composed(
            "experiment=custom", f"model.name={model}", "sampling.max_new_tokens=8", *overrides
        )
        self.policy = policy = ModelSource(config, start).policy(torch.device(device))
        self.model, self.renderer, self.backend = policy.model, policy.renderer, policy.backend
        self.strategy = TrainStrategy(policy, config)
        self.reference = None
        self.runner = make_runner(config, policy)
        self.greedy = self.runner.greedy
        self.temperature = self.runner.sampler.temperature

    def sample(self, prompts, count, seeds):
        self.policy.keep_media(prompts)
        return self.runner.rollouts(prompts, count, seeds)

    def freeze_reference(self):
        self.reference = Reference(self.strategy)

    def compute_logprobs(self, prompts, rollouts):
        return logprobs_with_kl(self.strategy, self.reference, prompts, rollouts, self.temperature)


def perturbed(actor, size=0.05):
    """Add noise to the trainable weights. A new adapter would hide a path that ignores it."""
    generator = torch.Generator().manual_seed(1)
    weights = actor.strategy.state_dict()
    moved = {k: w + size * torch.randn(w.shape, generator=generator) for k, w in weights.items()}
    actor.strategy.load_state_dict(moved)
    return actor


def prompts_of(actor, texts=TEXTS):
    """Render each text as a user's message."""
    chats = [[{"role": "user", "content": text}] for text in texts]
    return [Prompt(id=i, tokens=actor.renderer.encode_prompt(chat)) for i, chat in enumerate(chats)]


def random_tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randint(10, 250, (count,), generator=generator).tolist())


def uneven_prompts(*lengths):
    return [Prompt(id=i, tokens=random_tokens(length, i)) for i, length in enumerate(lengths)]


def log_probs_alone(model, prompts, groups):
    """Run each rollout as one unpadded row through the model's own forward."""
    rows = []
    for prompt, group in zip(prompts, groups, strict=True):
        for rollout in group:
            ids = torch.tensor(prompt.tokens + rollout.actions, device=model.device)
            log_probs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            rows.append(log_probs[range(len(ids) - 1), ids[1:]][prompt.length - 1 :])
    return torch.cat(rows)


def sampled_log_probs(groups):
    return torch.tensor(
        [x for group in groups for rollout in group for x in rollout.policy_log_probs]
    )


@torch.no_grad()
def gap_to_model(actor, prompts, groups):
    """Return the largest gap between a sampled token's log-prob and the model's own."""
    truth = log_probs_alone(actor.model, prompts, groups).cpu()
    return (sampled_log_probs(groups) - truth).abs().max()


def gradient(actor, output):
    """Return the flat gradient of a loss that weighs every row's log-probs differently."""
    mask = output.loss_mask
    signs = torch.linspace(-1, 2, len(mask), device=mask.device)[:, None]
    loss = (signs * output.log_probs + output.entropy)[mask].sum()
    gradients = torch.autograd.grad(loss, actor.policy.trainable_parameters())
    return torch.cat([values.flatten() for values in gradients])


def fix_logits(actor, logits, rest=-1e4):
    """Make the model give these logits, by token id, whatever it reads."""
    head = actor.model.get_output_embeddings()
    row = torch.full((head.out_features,), rest)
    row[list(logits)] = torch.tensor(list(logits.values()), dtype=row.dtype)
    head.register_forward_hook(lambda _, __, out: out * 0 + row)
    return actor

"""Training takes rollouts as plain data, whoever made them."""

import pytest
import torch

from lever_grpo.algorithm.loss import LOSSES
from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.protocol import Sampler
from lever_grpo.episodes.runner import Runner
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.recipes import language
from tests.support.language import Actor
from tests.support.models import END_OF_TURN

GAPPED = (True, True, False, False, False, True)
OBSERVATION = (80, 81, 82)


class TwoTurns(Runner):
    """Writes every rollout itself: two chosen tokens, an observation, and one more token."""

    def rollouts(self, examples, count, *_, **__):
        group = [
            Rollout((70 + i, END_OF_TURN, *OBSERVATION, 90 - i), loss_mask=GAPPED)
            for i in range(count)
        ]
        return [group for _ in examples]


def test_masked_tokens_get_no_loss_kl_or_entropy_term(train, chat_task, monkeypatch):
    def make_runner(config, policy, task):
        return TwoTurns(language.LocalSampler(policy.backend, config.sampling, policy.memory))

    def keeping_gradients(policy, *arguments):
        output = compute_logprobs(policy, *arguments)
        if output.log_probs.requires_grad:
            output.log_probs.retain_grad()
            output.entropy.retain_grad()
            outputs.append(output)
        return output

    def keeping_inputs(inputs, **settings):
        inputs.kl.retain_grad()
        loss_inputs.append(inputs)
        return ppo_loss(inputs, **settings)

    outputs, loss_inputs = [], []
    compute_logprobs, ppo_loss = LanguagePolicy.compute_logprobs, LOSSES["ppo"]
    monkeypatch.setattr(language, "make_runner", make_runner)
    monkeypatch.setattr(LanguagePolicy, "compute_logprobs", keeping_gradients)
    monkeypatch.setitem(LOSSES, "ppo", keeping_inputs)
    terms = ("kl.beta=0.5", "grpo.entropy_coef=0.1", "optimizer.micro_batch_size=999")
    run = train(*chat_task, *terms, "grpo.max_steps=2")

    assert run.findings("stop") == {}
    inputs, output, step = loss_inputs[-1], outputs[-1], run.steps()[-1]
    mask = torch.tensor(GAPPED).expand_as(inputs.log_probs)
    assert inputs.loss_mask.equal(mask)
    assert not inputs.log_probs[~mask].any()  # which the head has not even computed
    for term in (output.log_probs, output.entropy, inputs.kl):
        assert (term.grad != 0).equal(mask)
    assert step["kl"] == pytest.approx(inputs.kl[mask].mean().item())
    assert step["entropy"] == pytest.approx(inputs.entropy[mask].mean().item())
    assert step["length/mean"] == 3
    assert inputs.loss_weights.sum().item() == pytest.approx(1 / 3)


class SeparateModel(Sampler):
    """Samples from a second copy of the model, which learns only from the weights it is sent."""

    def __init__(self, model):
        super().__init__(temperature=1.0)
        self.copy = Actor(model, "execution.attention=sdpa")
        self.versions = []

    def submit(self, request):
        return self.copy.runner.sampler.submit(request)

    def step(self, ahead=False):
        self.copy.runner.sampler.weights_version = self.weights_version
        return self.copy.runner.sampler.step(ahead)

    def update_weights(self, weights, version):
        super().update_weights(weights, version)
        self.copy.strategy.load_state_dict(dict(weights))
        self.versions.append(version)


def test_a_sampler_that_is_not_the_policy_trains_it_just_the_same(
    train, chat_task, chat_model, monkeypatch
):
    settings = (*chat_task, "sft.max_steps=2", "grpo.max_steps=4")
    usual, sampler = train(*settings), SeparateModel(chat_model)
    monkeypatch.setattr(language, "make_runner", lambda *_: Runner(sampler))
    separate = train(*settings)
    assert len(set(usual.curve("reward/mean"))) > 1
    assert separate.curve("reward/mean") == usual.curve("reward/mean")
    assert separate.last_weights().equal(usual.last_weights())
    assert max(separate.curve("logprob_gap")) < 1e-4
    assert sampler.versions == sorted(set(sampler.versions))


def test_the_doctor_stops_a_sampler_that_ignores_new_weights(
    stopped, chat_task, chat_model, monkeypatch
):
    sampler = SeparateModel(chat_model)
    monkeypatch.setattr(sampler, "update_weights", lambda *_: None)
    monkeypatch.setattr(language, "make_runner", lambda *_: Runner(sampler))
    assert len(stopped("logprob_mismatch", *chat_task).steps()) == 2


def test_a_rollout_names_the_weights_that_made_it(train, chat_task, monkeypatch):
    def noting(runner, examples, count, seeds, **options):
        groups = rollouts(runner, examples, count, seeds, **options)
        versions.extend({x for rollout in groups[0] for x in rollout.versions} if seeds else ())
        return groups

    versions, rollouts = [], Runner.rollouts
    monkeypatch.setattr(Runner, "rollouts", noting)
    train(*chat_task, "doctor.enabled=false", "grpo.updates_per_rollout=2", "grpo.max_steps=6")
    assert versions == [0, 2, 4]


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="3 actions have a mask of 2"):
        Rollout((1, 2, 3), loss_mask=(True, False))

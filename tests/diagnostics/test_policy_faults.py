"""Each fault is planted in the policy of a real run, and has to be named."""

import json
import shutil

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local.draw import Draw
from lever_grpo.engine.local.sampler import LocalSampler
from lever_grpo.episodes.runner import Runner
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.language.media_encoder import MediaEncoder
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.selector.policy import SelectorPolicy
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference
from lever_grpo.training.module import StageModule
from tests.support import models, vision

pytestmark = pytest.mark.slow


@pytest.fixture
def wrap(monkeypatch):
    """Replace a method by `change(original, self, ...)`."""

    def patch(owner, name, change):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: change(original, *a, **k))

    return patch


@pytest.fixture(params=["language", "selector"])
def either(request, chat_task, stored_task):
    """A policy's class, and overrides for a short run of both stages."""
    if request.param == "language":
        return LanguagePolicy, [*chat_task, "sft.max_steps=3"]
    return SelectorPolicy, [*stored_task, "rce.epochs=1", "rce.lr=3e-3", "grpo.lr=3e-3"]


@pytest.fixture(scope="module")
def image_task(tmp_path_factory, qwen_vl, chat_task):
    folder = tmp_path_factory.mktemp("images")
    rows = [
        {"prompt": "get", "image": vision.write_image(folder / f"{i}.png", i)} for i in range(8)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    return [*chat_task, f"model.name={qwen_vl}", f"data.train={folder}/rows.json"]


def test_log_probs_taken_from_generation(stopped, either, wrap):
    def from_generation(score, self, examples, samples, temperature):
        kept = [torch.tensor(rollout.log_probs) for group in samples for rollout in group]
        return score(self, examples, samples, temperature)._replace(
            log_probs=pad_sequence(kept, True)
        )

    wrap(either[0], "compute_logprobs", from_generation)
    run = stopped("no_gradient", *either[1])
    assert "come from generation" in run.findings()["no_gradient"]
    assert not (run.path / "metrics.jsonl").exists()


def test_a_connector_that_the_gradient_never_reaches(stopped, image_task, wrap):
    wrap(MediaEncoder, "_features", lambda features, *a: features(*a).detach())
    assert "of the connector" in stopped("no_gradient", *image_task).findings()["no_gradient"]


@pytest.mark.parametrize("blind", ["sampler", "policy", "reference"])
def test_an_image_left_out_of_one_pass_alone(stopped, image_task, wrap, blind):
    now = ["policy"]

    def during(name):
        def run(method, *arguments):
            now.append(name)
            try:
                return method(*arguments)
            finally:
                now.pop()

        return run

    def score(method, path, *arguments):
        return during("reference" if now[-1] == "reference" else "policy")(method, path, *arguments)

    def features(method, *arguments):
        states = method(*arguments)
        return states - states.detach() if policies and now[-1] == blind else states

    policies = set()
    wrap(TrainStrategy, "begin_stage", lambda begin, s, *a: policies.add(s) or begin(s, *a))
    wrap(Runner, "rollouts", during("sampler"))
    wrap(LocalSampler, "_new_decoder", during("its first use"))
    wrap(Reference, "compute_logprobs", during("reference"))
    wrap(PackedBackend, "compute_logprobs", lambda m, *a: score(m, *a) if policies else m(*a))
    wrap(MediaEncoder, "_features", features)
    message = stopped("media_ignored", *image_task).findings()["media_ignored"]
    assert f"from the {blind}. The image or clip never arrives in 1 of the 3" in message


def test_a_completion_cut_at_the_unpadded_prompts_length(stopped, chat_task, wrap):
    def cut_wrongly(rollouts, self, examples, *arguments):
        def padded(prompt, rollout):
            row = (0,) * (width - len(prompt)) + prompt + rollout.actions
            return Rollout(row[len(prompt) :], rollout.truncated)

        width = max(len(example.tokens) for example in examples)
        pairs = zip(examples, rollouts(self, examples, *arguments), strict=True)
        return [[padded(example.tokens, x) for x in group] for example, group in pairs]

    wrap(Runner, "rollouts", cut_wrongly)
    assert (
        "tokens of its prompt" in stopped("boundary_leak", *chat_task).findings()["boundary_leak"]
    )


def test_padding_counted_as_completion(stopped, chat_task, wrap):
    def padded(rollouts, *arguments):
        ends = (models.END_OF_TURN,) * 3
        return [[Rollout(x.actions[:3] + ends) for x in group] for group in rollouts(*arguments)]

    wrap(Runner, "rollouts", padded)
    assert "2 end tokens" in stopped("boundary_leak", *chat_task).findings()["boundary_leak"]


def test_a_mask_that_is_off_by_one(stopped, either, wrap):
    def shifted(score, *arguments):
        scores = score(*arguments)
        return scores._replace(loss_mask=scores.loss_mask & (scores.loss_mask.cumsum(1) > 1))

    wrap(either[0], "compute_logprobs", shifted)
    assert "mask covers" in stopped("boundary_leak", *either[1]).findings()["boundary_leak"]


def test_a_temperature_on_one_side(stopped, chat_task, wrap):
    wrap(LanguagePolicy, "compute_logprobs", lambda compute, *a: compute(*a[:-1], 1.0))
    run = stopped("logprob_mismatch", *chat_task, "sampling.temperature=0.7")
    assert "another temperature" in run.findings()["logprob_mismatch"]


def test_dropout(stopped, chat_task, wrap, tmp_path):
    wrap(Head, "logits", lambda f, self, x, **k: f(self, torch.dropout(x, 0.1, bool(begun)), **k))
    wrap(LanguagePolicy, "begin_stage", lambda begin, *a: begun.append(1) or begin(*a))
    begun = []
    assert "dropout is on" in stopped("logprob_mismatch", *chat_task).findings()["logprob_mismatch"]


def test_a_reference_taken_before_pretraining(stopped, either, wrap):
    first = {}
    wrap(
        TrainStrategy,
        "frozen_copy",
        lambda take, s, *_: take(s, first.setdefault(s, s.state_dict())),
    )
    run = stopped("reference_mismatch", *either[1], "checkpoint.metric=last")
    assert "taken before pretraining" in run.findings()["reference_mismatch"]
    assert {step["stage"] for step in run.steps()} == {"pretrain"}


def test_a_reference_that_moves(stopped, chat_task, monkeypatch):
    def share(self, weights=None):
        return {name: weight.data for name, weight in self.policy.trainable_state_dict().items()}

    monkeypatch.setattr(TrainStrategy, "frozen_copy", share)
    assert (
        "have moved" in stopped("reference_mismatch", *chat_task).findings()["reference_mismatch"]
    )


def test_an_optimiser_without_the_weights(stopped, either, wrap):
    def of_others(_, self):
        return torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])

    wrap(StageModule, "configure_optimizers", of_others)
    assert len(stopped("weights_unchanged", *either[1]).steps()) == 2


def test_updates_that_are_lost_to_rounding(stopped, chat_task):
    stopped("weights_unchanged", *chat_task, "grpo.lr=1e-13")


def test_a_penalty_that_counts_the_prompt_leaves_answers_of_one_token(train, chat_task, wrap):
    def steer(method, self, logits, choices):
        prompt_counts = torch.ones_like(logits).index_fill(1, self._end_ids, 0)  # a long prompt's
        return method(self, logits - self.settings.presence_penalty * prompt_counts, choices)

    settings = (*chat_task, "sampling.presence_penalty=20", "grpo.max_steps=4")
    assert "short_completions" not in train(*settings).findings()
    wrap(Draw, "_process_logits", steer)
    assert "have 1.0 tokens" in train(*settings).findings("warn")["short_completions"]


@pytest.fixture(scope="module")
def after_sft(train, chat_task):
    return train(*chat_task, "sft.max_steps=2", "grpo.max_steps=0")


def test_an_adapter_trained_on_another_template(train, chat_task, chat_model, after_sft, tmp_path):
    other = shutil.copytree(chat_model, tmp_path / "model")
    (other / "chat_template.jinja").write_text(
        models.CHAT_TEMPLATE.replace("m.role }}", "m.role }}:")
    )
    adapter = train(*chat_task, f"model.name={other}", "sft.max_steps=2", "grpo.max_steps=0").path
    (adapter / "export" / "lever_grpo.yaml").unlink()  # as from another trainer
    message = train(*chat_task, f"init_from={adapter}/export").findings()["template_mismatch"]
    assert "another chat template" in message
    assert "template_mismatch" not in train(*chat_task, f"init_from={after_sft.path}").findings()


def test_an_adapter_trained_under_other_chat_settings(train, chat_task, after_sft):
    run = train(*chat_task, f"init_from={after_sft.path}", "chat.system=Hello")
    assert "'system" in run.findings("warn")["template_mismatch"]

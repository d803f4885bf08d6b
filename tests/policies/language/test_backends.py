"""The fast path against the plain one, and the plain one against the model alone."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.engine.local import decoder_choice
from lever_grpo.models import tuning
from lever_grpo.policies.language import backend_choice, head
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from tests.support import models
from tests.support.language import Actor, gradient, perturbed, prompts_of

SETTINGS = ("sampling.temperature=0.7", "grpo.entropy_coef=0.1")
FAMILIES = {
    "Llama": {},
    "Qwen2": {},
    "Qwen3": {},
    "Granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5, "embedding_multiplier": 3.0},
    "Cohere": {"logit_scale": 0.5},
    "Gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 4},
}


def uneven(groups):
    """Completions of 1 to 8 tokens."""
    return [
        [Rollout(s.actions[: 1 + (3 * i + 5 * j) % 8]) for j, s in enumerate(g)]
        for i, g in enumerate(groups)
    ]


def alone(actor, prompt, rollout):
    """One unpadded row through the model's own forward."""
    ids = torch.tensor(prompt.tokens + rollout.actions)
    log_probs = (actor.model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1)
    return log_probs[range(len(ids) - 1), ids[1:]][len(prompt.tokens) - 1 :]


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("Llama", 4),
        ("Llama", 0),
        ("Qwen2", 4),
        ("Granite", 4),
        pytest.param("real", 4, marks=pytest.mark.downloads),
    ],
)
def test_fast_and_plain_agree_in_samples_log_probs_and_gradients(tmp_path, family, lora):
    real = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = real if family == "real" else models.save_chat(tmp_path, family, **FAMILIES[family])
    results = []
    for attention, path in [("shared", PackedBackend), ("eager", HFBackend)]:
        settings = f"lora.r={lora}", f"execution.attention={attention}", "model.dtype=float32"
        actor = Actor(model, *SETTINGS, *settings)
        assert isinstance(perturbed(actor, 0.01).backend, path)
        prompts = prompts_of(actor)[1:3] if family == "real" else prompts_of(actor)
        rollouts = actor.sample(prompts, 3, seeds=range(len(prompts)))
        output = actor.compute_logprobs(prompts, uneven(rollouts))
        results.append((rollouts, output.log_probs, output.entropy, gradient(actor, output)))
    fast, plain = results
    assert fast[0] == plain[0]
    torch.testing.assert_close(fast[1:3], plain[1:3], atol=1e-4, rtol=0)
    assert (fast[3] - plain[3]).norm() < 1e-4 * plain[3].norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_sampler_and_trainer_give_the_models_own_log_probs(tmp_path, family):
    actor = perturbed(Actor(models.save_chat(tmp_path, family, **FAMILIES[family]), *SETTINGS))
    assert isinstance(actor.backend, HFBackend) == (family == "Gemma2")
    prompts = prompts_of(actor)
    rollouts = actor.sample(prompts, 2, seeds=range(4))
    truth = torch.cat(
        [alone(actor, p, s) for p, group in zip(prompts, rollouts, strict=True) for s in group]
    )
    output = actor.compute_logprobs(prompts, rollouts)
    sampled = torch.tensor(
        [value for group in rollouts for rollout in group for value in rollout.log_probs]
    )
    torch.testing.assert_close(output.log_probs[output.loss_mask], truth, atol=1e-4, rtol=0)
    torch.testing.assert_close(sampled, truth.detach(), atol=1e-4, rtol=0)
    assert gradient(actor, output).norm() > 0


def test_a_head_that_we_get_wrong_sends_the_run_to_the_plain_path(chat_model, monkeypatch, capsys):
    right = head.Head.logits
    monkeypatch.setattr(head.Head, "logits", lambda *a, **k: 1.1 * right(*a, **k))
    actor = Actor(chat_model, *SETTINGS)
    assert isinstance(actor.backend, HFBackend)
    [prompt], rollout = prompts_of(actor, ["get"]), Rollout((70, 71, 72))
    log_probs = actor.compute_logprobs([prompt], [[rollout]]).log_probs[0]
    torch.testing.assert_close(log_probs, alone(actor, prompt, rollout), atol=1e-4, rtol=0)
    assert "its log-probs differ" in capsys.readouterr().err


def test_each_prompt_is_computed_once_and_finished_rows_leave(chat_model):
    actor, counts = Actor(chat_model, "sampling.stop=[a,e,i]"), []
    actor.greedy(prompts_of(actor))  # the engine's first use is checked
    embedding = actor.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    [prompt] = prompts_of(actor, ["fix it"])
    [rollouts] = actor.sample([prompt], 16, seeds=[0])
    needed = len(prompt.tokens) + sum(len(rollout.actions) - 1 for rollout in rollouts)
    assert len({len(rollout.actions) for rollout in rollouts}) > 2
    assert sum(counts) == needed
    actor.compute_logprobs([prompt], [rollouts])
    assert counts[-1] == needed


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_checkpointing_and_a_chunked_head_change_nothing(chat_model, attention, monkeypatch):
    results, calls = [], []
    for saving in (False, True):
        at_once = 2000 if saving else 2**25
        monkeypatch.setattr(tuning, "CPU", replace(tuning.CPU, logits_at_once=at_once))
        execution = (
            f"execution.attention={attention}",
            f"execution.gradient_checkpointing={saving}",
        )
        actor = perturbed(Actor(chat_model, *SETTINGS, *execution))
        prompts = prompts_of(actor)
        actor.freeze_reference()
        rollouts = perturbed(actor).sample(prompts, 2, seeds=range(4))
        output = actor.compute_logprobs(prompts, rollouts)
        norm = actor.model.get_base_model().model.layers[0].input_layernorm
        norm.register_forward_hook(lambda *_, saving=saving: calls.append(saving))
        results.append((rollouts, gradient(actor, output)))
    assert calls == [True] * (1 if attention == "shared" else 2)  # two buckets of length
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [0, 4])
def test_the_reference_is_the_policy_as_it_was_and_copies_only_what_trains(chat_model, lora):
    actor = perturbed(Actor(chat_model, f"lora.r={lora}"))
    prompts = prompts_of(actor)
    rollouts = actor.sample(prompts, 2, seeds=range(4))
    before = actor.compute_logprobs(prompts, rollouts).log_probs
    actor.freeze_reference()
    assert not actor.compute_logprobs(prompts, rollouts).kl.any()
    after = perturbed(actor).compute_logprobs(prompts, rollouts)
    gap = before - after.log_probs
    assert gap.abs().max() > 0.1
    torch.testing.assert_close(after.kl, gap.exp() - gap - 1, atol=1e-4, rtol=1e-4)
    assert all("lora_" in name for name in actor.reference.state_dict()) == bool(lora)


@pytest.mark.parametrize(("dtype", "lora"), [("float32", 4), ("bfloat16", 4), ("bfloat16", 0)])
def test_sampling_leaves_every_weight_bit_identical(chat_model, dtype, lora):
    actor = perturbed(Actor(chat_model, f"model.dtype={dtype}", f"lora.r={lora}"))
    before = {name: value.clone() for name, value in actor.policy.state_dict().items()}
    prompts = prompts_of(actor)
    rollouts = actor.sample(prompts, 2, seeds=range(4))
    assert isinstance(actor.backend, PackedBackend)
    assert all(value.equal(before[name]) for name, value in actor.policy.state_dict().items())
    assert gradient(actor, actor.compute_logprobs(prompts, rollouts)).dtype == torch.float32


def test_dropout_is_off(tmp_path):
    actor = Actor(models.save_chat(tmp_path, attention_dropout=0.5), "execution.attention=eager")
    prompts = prompts_of(actor)
    rollouts = actor.sample(prompts, 2, seeds=range(4))
    assert actor.compute_logprobs(prompts, rollouts).log_probs.equal(
        actor.compute_logprobs(prompts, rollouts).log_probs
    )


def test_mixed_precisions_rounding_costs_neither_the_fast_path_nor_pages(chat_model, capsys):
    with (
        mock.patch.object(backend_choice, "tolerance_for", return_value=1e-5),
        mock.patch.object(decoder_choice, "tolerance_for", return_value=1e-5),
    ):
        actor = Actor(chat_model, "model.dtype=bf16-mixed")
        actor.sample(prompts_of(actor), 2, range(4))
    assert isinstance(actor.backend, PackedBackend)
    assert actor.backend.precision.update == torch.bfloat16
    assert "more slowly" not in capsys.readouterr().err

"""Long and uneven sequences, under a CPU's tuning and a GPU's, against the model alone."""

from dataclasses import replace

import pytest
import torch
import transformers

import lever_grpo
from lever_grpo.core.rollouts import Rollout
from lever_grpo.models import tuning
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.training.memory.tracker import LiveBytes
from tests.support import models
from tests.support.commands import read_lines
from tests.support.language import (
    Actor,
    gradient,
    log_probs_alone,
    perturbed,
    prompts_of,
    random_tokens,
    sampled_log_probs,
    uneven_prompts,
)

WINDOWS = {"Llama": {}, "Mistral": {"sliding_window": 11}}


@pytest.fixture(params=["CPU", "GPU"])
def either_tuning(request, monkeypatch):
    """With thresholds so low that short sequences reach every way of attending."""
    small = replace(getattr(tuning, request.param), queries_at_once=8, logits_at_once=4000)
    monkeypatch.setattr(tuning, "CPU", small)


@pytest.mark.usefixtures("either_tuning")
@pytest.mark.parametrize("attention", ["shared", "sdpa"])
@pytest.mark.parametrize("family", WINDOWS)
def test_uneven_rows_get_the_models_own_log_probs_and_gradient(tmp_path, family, attention):
    model = models.save_chat(tmp_path, family, **WINDOWS[family])
    actor, prompts = (
        perturbed(Actor(model, f"execution.attention={attention}")),
        uneven_prompts(3, 40, 3),
    )
    lengths = [(70, 1, 33, 64, 9), (2, 50, 19), (20,)]
    groups = [[Rollout(random_tokens(n, n)) for n in group] for group in lengths]
    output = actor.compute_logprobs(prompts, groups)
    computed, truth = (
        output.log_probs[output.loss_mask],
        log_probs_alone(actor.model, prompts, groups),
    )
    torch.testing.assert_close(computed, truth, atol=1e-4, rtol=0)
    weights, signs = actor.policy.trainable_parameters(), torch.linspace(-1, 2, len(truth))
    gradients = [torch.autograd.grad(values @ signs, weights) for values in (computed, truth)]
    ours, theirs = (torch.cat([part.flatten() for part in parts]) for parts in gradients)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def peak_of_a_pass(actor, prompt_lengths, lengths):
    prompts = uneven_prompts(*prompt_lengths)
    groups = [[Rollout(random_tokens(n, i)) for i, n in enumerate(lengths)] for _ in prompts]
    with LiveBytes([]) as tracker:
        actor.compute_logprobs(prompts, groups).log_probs.sum().backward()
    return tracker.peak


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_a_passs_memory_is_linear_in_its_tokens_and_keeps_no_logits(
    tmp_path, attention, monkeypatch
):
    monkeypatch.setattr(
        tuning, "CPU", replace(tuning.CPU, logits_at_once=2**17, queries_at_once=32)
    )
    actor = Actor(models.save_chat(tmp_path, vocab_size=8000), f"execution.attention={attention}")
    short, long = (peak_of_a_pass(actor, [n], [n, n]) for n in (200, 800))
    assert long < 4 * short
    assert long < 1600 * 8000 * 4 / 2  # half of the logits
    alone = peak_of_a_pass(actor, [800], [32])
    beside_short_ones = peak_of_a_pass(actor, [800] + [8] * 7, [4])
    assert beside_short_ones < 1.3 * alone


def test_bfloat16_sampling_keeps_the_scores_of_large_keys(tmp_path):
    """Qwen2.5's keys reach about 170 in their slowest rotary dimensions."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    models.save_chat(tmp_path, "Qwen2", **sizes, initializer_range=0.1, rope_parameters=rope)
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    attention = exact.model.layers[0].self_attn
    attention.k_proj.weight[31::32], attention.k_proj.bias[31::32] = 0, 170
    attention.q_proj.bias[31::32] = 2
    exact.save_pretrained(tmp_path)
    results = []
    for path in ("shared", "sdpa"):
        lengths = ("sampling.min_new_tokens=40", "sampling.max_new_tokens=40")
        actor = Actor(tmp_path, "model.dtype=bfloat16", *lengths, f"execution.attention={path}")
        assert isinstance(actor.backend, PackedBackend) == (path == "shared")
        prompts = prompts_of(actor)
        groups = results[0][0] if results else actor.sample(prompts, 2, range(4))
        output = actor.compute_logprobs(prompts, groups)
        results.append((groups, output.log_probs[output.loss_mask], gradient(actor, output)))
    (groups, fast, fast_gradient), (_, plain, plain_gradient) = results
    assert (sampled_log_probs(groups) - plain).abs().mean() < 0.02
    assert (fast - plain).abs().mean() < 0.02
    assert (fast_gradient - plain_gradient).norm() < 0.15 * plain_gradient.norm()


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_a_longrope_model_trains_across_its_original_context(train, chat_task, tmp_path, attention):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 9.0, 27.0]}
    context = {"original_max_position_embeddings": 40}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **context}
    models.save_chat(tmp_path, "Phi3", max_position_embeddings=320, rope_parameters=rope, **context)
    lengths = (
        "sampling.min_new_tokens=30",
        "sampling.max_new_tokens=30",
        "lora.targets=all-linear",
    )
    run = train(*chat_task, f"model.name={tmp_path}", *lengths, f"execution.attention={attention}")
    assert max(run.curve("logprob_gap")) < 1e-4
    rows = read_lines(run.path / "predictions" / "grpo.test.jsonl")
    chats = [[{"role": "user", "content": row["details"]["input"]}] for row in rows]
    assert lever_grpo.load(run.path).generate(chats) == [row["details"]["output"] for row in rows]

"""Long and uneven sequences, under a CPU's tuning and a GPU's, against the model alone."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import lever_grpo
from lever_grpo.core.rollouts import Rollout
from lever_grpo.models import tuning
from lever_grpo.policies.language import packed_backend, packing
from lever_grpo.policies.language.decoding import cuda_graph, token_sampler
from lever_grpo.policies.language.decoding.fused_decoder import FusedDecoder
from lever_grpo.policies.language.decoding.kv_cache import KVCache
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import Prompt
from lever_grpo.training.memory.tracker import LiveBytes
from tests.support import models
from tests.support.commands import read_lines
from tests.support.language import Actor, fix_logits, gradient, perturbed, prompts_of

WINDOWS = {"Llama": {}, "Mistral": {"sliding_window": 11}}


@pytest.fixture(params=["CPU", "GPU"])
def either_tuning(request, monkeypatch):
    """With thresholds so low that short sequences reach every way of attending."""
    small = replace(getattr(tuning, request.param), queries_at_once=8, logits_at_once=4000)
    monkeypatch.setattr(tuning, "CPU", small)
    monkeypatch.setattr(packing, "_LONG_COMPLETION", 30)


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
            ids = torch.tensor(prompt.tokens + rollout.actions)
            log_probs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            rows.append(log_probs[range(len(ids) - 1), ids[1:]][prompt.length - 1 :])
    return torch.cat(rows)


def sampled_log_probs(groups):
    return torch.tensor([x for group in groups for rollout in group for x in rollout.log_probs])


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


def ending_now_and_then(model, *overrides):
    return perturbed(
        Actor(model, "sampling.max_new_tokens=90", "sampling.stop=[q,z,j,x]", *overrides)
    )


@pytest.mark.usefixtures("either_tuning")
@pytest.mark.parametrize("family", WINDOWS)
def test_a_cache_that_grows_and_loses_rows_gives_the_models_own_log_probs(tmp_path, family):
    actor = ending_now_and_then(models.save_chat(tmp_path, family, **WINDOWS[family]))
    prompts = uneven_prompts(5, 700, 9, 30)
    groups = actor.sample(prompts, 4, range(4))
    lengths = {len(rollout.actions) for group in groups for rollout in group}
    assert min(lengths) < 11 < 64 < max(lengths)
    truth = log_probs_alone(actor.model, prompts, groups).detach()
    torch.testing.assert_close(sampled_log_probs(groups), truth, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_the_fused_decoder_gives_the_models_own_log_probs(tmp_path, family, monkeypatch):
    # Every weight is perturbed, since new norms are all 1 and new biases 0. The MLP's are packed.
    model = models.save_chat(tmp_path, family, intermediate_size=2048, **models.FAMILIES[family])
    actor = perturbed(Actor(model, "lora.r=0", "sampling.max_new_tokens=20"))
    prompts, steps, step = uneven_prompts(5, 12), [], FusedDecoder.__call__
    monkeypatch.setattr(FusedDecoder, "__call__", lambda *a: steps.append(1) or step(*a))
    groups = actor.sample(prompts, 3, range(2))
    assert len(steps) == 20
    truth = log_probs_alone(actor.model, prompts, groups).detach()
    torch.testing.assert_close(sampled_log_probs(groups), truth, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", WINDOWS)
def test_a_recorded_decoding_step_replays_rightly(tmp_path, family, monkeypatch, capsys):
    """A trace, like a CUDA graph, repeats tensor operations and none of the Python around them."""

    def record(step, tokens):
        recordings.append(len(tokens))
        return make_fx(lambda tokens: step(tokens))(tokens)

    monkeypatch.setattr(tuning, "CPU", tuning.GPU)
    model = models.save_chat(tmp_path, family, num_hidden_layers=1, **WINDOWS[family])
    actor, prompts, recordings = ending_now_and_then(model), uneven_prompts(5, 20), []
    direct = actor.sample(prompts, 3, range(2))
    monkeypatch.setattr(cuda_graph, "record", record)
    monkeypatch.setattr(
        packed_backend, "ReplayedStep", lambda s, _: cuda_graph.ReplayedStep(s, True)
    )
    replayed = actor.sample(prompts, 3, range(2))
    assert replayed == direct
    assert sampled_log_probs(replayed).equal(sampled_log_probs(direct))
    assert len(set(recordings)) > 1
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_a_recording_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(cuda_graph, "record", lambda step, tokens: torch.zeros_like)
    step = cuda_graph.ReplayedStep(lambda tokens: tokens + 1, may_record=True)
    assert [step(torch.tensor([float(i)])).item() for i in range(9)] == list(range(1, 10))
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


def test_the_cache_holds_what_is_written_and_not_the_limit(chat_model, monkeypatch):
    def noting(cache, rows):
        has_changed = advance(cache, rows)
        sizes.extend(
            layer.keys.shape for bucket in cache._buckets for layer in bucket.layers.values()
        )
        return has_changed

    actor, sizes, advance = (
        ending_now_and_then(chat_model, "sampling.max_new_tokens=2000"),
        [],
        KVCache.advance,
    )
    monkeypatch.setattr(KVCache, "advance", noting)
    [group] = actor.sample(uneven_prompts(5), 8, [0])
    longest = max(len(rollout.actions) for rollout in group)
    assert longest - 1 <= sizes[-1][2] <= max(longest + 32, longest * 1.25)
    assert (sizes[0][0], sizes[-1][0]) == (8, 1)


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


def test_a_draw_is_the_inverse_of_the_whole_running_sum():
    generator = torch.Generator().manual_seed(0)
    weights = (4 * torch.randn(500, 1000, generator=generator)).softmax(-1)
    weights[:, ::3] = 0
    uniforms = torch.rand(500, generator=generator, dtype=torch.float64)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    running = weights.double().cumsum(-1)
    expected = torch.searchsorted(running, uniforms[:, None] * running[:, -1:], right=True)[:, 0]
    drawn = token_sampler._inverse_cdf(weights, uniforms)
    assert drawn[2:].equal(expected[2:])
    assert (weights[range(500), drawn] > 0).all()


def test_a_nucleus_of_any_size_is_sampled_whole(chat_model, monkeypatch):
    monkeypatch.setattr(token_sampler, "_USUAL_NUCLEUS", 3)
    logits = {70 + i: -i / 100 for i in range(10)}
    actor = fix_logits(Actor(chat_model, "sampling.top_p=0.75"), logits)
    [group] = actor.sample(uneven_prompts(3), 40, [0])
    assert {token for rollout in group for token in rollout.actions} == set(range(70, 78))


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

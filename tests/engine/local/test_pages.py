"""Sampling over pages, against the model's own forward pass."""

import weakref
from dataclasses import replace

import pytest
import torch

from lever_grpo.engine.local import draw
from lever_grpo.engine.local.fused_decoder import FusedDecoder
from lever_grpo.engine.local.kv_cache import KVCache
from lever_grpo.engine.local.paged_attention import InPlaceAttention
from lever_grpo.engine.local.scheduler import Scheduler
from lever_grpo.models import tuning
from tests.support import models, vision
from tests.support.language import (
    Actor,
    fix_logits,
    gap_to_model,
    gradient,
    perturbed,
    uneven_prompts,
)

WINDOWS = {"Llama": {}, "Mistral": {"sliding_window": 11}}


def ending_now_and_then(model, *overrides):
    settings = ("sampling.max_new_tokens=90", "sampling.stop=[q,z,j,x]", *overrides)
    return perturbed(Actor(model, *settings))


def with_limits(actor, **changes):
    limits = replace(actor.policy.memory.sampling_limits(), **changes)
    actor.policy.memory.sampling_limits = lambda: limits
    return actor


@pytest.fixture
def evictions(monkeypatch):
    """The sequences that are evicted."""
    evicted, evict = [], Scheduler.evict
    monkeypatch.setattr(Scheduler, "evict", lambda s, x: evicted.append(x) or evict(s, x))
    return evicted


@pytest.mark.parametrize("device", ["CPU", "GPU"])
@pytest.mark.parametrize("family", WINDOWS)
def test_uneven_rows_get_the_models_own_log_probs_also_in_a_small_pool(
    tmp_path, family, device, monkeypatch, evictions
):
    monkeypatch.setattr(tuning, "CPU", replace(getattr(tuning, device), page_size=16))
    model = models.save_chat(tmp_path, family, **WINDOWS[family])
    actor, prompts = ending_now_and_then(model), uneven_prompts(5, 100, 9, 32)
    groups = actor.sample(prompts, 4, range(4))
    lengths = {len(rollout.actions) for group in groups for rollout in group}
    assert min(lengths) < 11 < 64 < max(lengths)
    assert gap_to_model(actor, prompts, groups) < 1e-4
    assert not evictions
    cramped = with_limits(ending_now_and_then(model), rows=7, pages=16, pass_tokens=23)
    assert cramped.sample(prompts, 4, range(4)) == groups
    assert evictions


@pytest.mark.parametrize("model", ["qwen_vl", "smol_vlm"])
def test_a_prompt_with_an_image_is_computed_again_in_chunks(request, model, tmp_path, evictions):
    def actor():
        lengths = ("sampling.min_new_tokens=40", "sampling.max_new_tokens=40")
        return perturbed(Actor(request.getfixturevalue(model), *lengths))

    roomy = actor()
    images = [vision.write_image(tmp_path / f"{seed}.png", seed) for seed in range(2)]
    prompts = [vision.prompt_of(roomy, image=image) for image in images]
    groups = roomy.sample(prompts, 3, range(2))
    [tokens] = roomy.backend.expand(prompts[:1]).prompts
    cramped = with_limits(actor(), pages=len(tokens) // 16 + 7, pass_tokens=7)
    assert cramped.sample(prompts, 3, range(2)) == groups
    assert evictions


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_the_fused_decoder_gives_the_models_own_log_probs(tmp_path, family, monkeypatch):
    # Every weight is perturbed, since new norms are all 1 and new biases 0. The MLP's are packed.
    model = models.save_chat(tmp_path, family, intermediate_size=2048, **models.FAMILIES[family])
    actor = perturbed(Actor(model, "lora.r=0", "sampling.max_new_tokens=20"))
    prompts, steps, step = uneven_prompts(5, 12), [], FusedDecoder.__call__
    actor.greedy(prompts)
    monkeypatch.setattr(FusedDecoder, "__call__", lambda *a: steps.append(1) or step(*a))
    assert gap_to_model(actor, prompts, actor.sample(prompts, 3, range(2))) < 1e-4
    assert len(steps) == 20


def test_the_cache_holds_what_is_written_and_is_freed_afterwards(chat_model, monkeypatch):
    def noting(cache, *arguments):
        reserve(cache, *arguments)
        caches.append((cache, cache.pages))

    caches, reserve = [], KVCache.reserve
    monkeypatch.setattr(KVCache, "reserve", noting)
    actor = ending_now_and_then(chat_model, "sampling.max_new_tokens=2000")
    [group] = actor.sample(uneven_prompts(5), 32, [0])
    written = sum(len(rollout.actions) // 16 + 2 for rollout in group)
    assert 32 < max(pages for _, pages in caches) <= 1.25 * written + 16
    assert not caches[-1][0].keys


def test_pages_that_give_other_log_probs_are_left_for_waves(chat_model, monkeypatch, capsys):
    monkeypatch.setattr(InPlaceAttention, "_attend", lambda _, query, *__: torch.ones_like(query))
    actor, prompts = ending_now_and_then(chat_model), uneven_prompts(5, 20)
    assert gap_to_model(actor, prompts, actor.sample(prompts, 2, range(2))) < 1e-4
    actor.greedy(prompts)
    assert capsys.readouterr().err.count("more slowly, without pages: the log-probs differed") == 1


def test_given_tokens_are_scored_as_the_trainer_scores_them(chat_model):
    for attention in ("shared", "sdpa"):
        settings = (f"execution.attention={attention}", "sampling.presence_penalty=1")
        actor, prompts = ending_now_and_then(chat_model, *settings), uneven_prompts(5, 20)
        rollouts = [[rollout] for rollout in actor.greedy(prompts)[::-1]]
        scores = actor.runner.sampler.score(prompts, rollouts)
        output = actor.compute_logprobs(prompts, rollouts)
        expected = output.log_probs[output.loss_mask].tolist()
        assert scores[0] + scores[1] == pytest.approx(expected, abs=1e-4)


def test_a_live_adapter_keeps_an_update_that_merging_in_bfloat16_would_lose(chat_model):
    actor = Actor(chat_model, "model.dtype=bfloat16", "lora.targets=all-linear")
    layer = actor.model.get_base_model().model.layers[0].mlp.up_proj
    base = layer.base_layer.weight
    base.data[:, 1] = base.data[:, 0] = 1  # so that the base layer's output cancels
    layer.lora_B["default"].weight.data.fill_(1e-5)
    before = base.clone()
    inputs = torch.zeros(1, layer.in_features, dtype=torch.bfloat16)
    inputs[0, :2] = torch.tensor([1, -1])
    delta = layer.get_delta_weight("default").detach()
    assert (base + delta).bfloat16()[:, :2].equal(base[:, :2])
    with actor.backend.decoding_weights.in_use(steps=8) as forwards:
        torch.testing.assert_close(
            layer(inputs).float(), inputs.float() @ delta.T, atol=0, rtol=0.05
        )
        assert forwards[layer].weight.data_ptr() == base.data_ptr()  # there is no second copy
    assert base.equal(before)


def test_a_base_weight_that_moves_leaves_no_copy_behind(chat_model):
    actor, prompts = perturbed(Actor(chat_model, "model.dtype=bfloat16")), uneven_prompts(5)
    groups = actor.sample(prompts, 2, [0])
    weight = actor.model.get_base_model().model.layers[0].self_attn.q_proj.base_layer.weight
    earlier = weakref.ref(weight.untyped_storage())
    assert earlier().nbytes() > weight.nbytes
    weight.data = weight.data.clone()
    assert earlier() is None
    assert actor.sample(prompts, 2, [0]) == groups


def test_sampling_may_begin_under_inference_mode(chat_model):
    actor, prompts = perturbed(Actor(chat_model, "model.dtype=bfloat16")), uneven_prompts(5)
    with torch.inference_mode():
        groups = actor.sample(prompts, 2, [0])
    assert actor.sample(prompts, 2, [0]) == groups
    assert gradient(actor, actor.compute_logprobs(prompts, groups)).any()


def test_a_draw_is_the_inverse_of_the_whole_running_sum():
    generator = torch.Generator().manual_seed(0)
    weights = (4 * torch.randn(500, 1000, generator=generator)).softmax(-1)
    weights[:, ::3] = 0
    uniforms = torch.rand(500, 1, generator=generator, dtype=torch.float64)
    uniforms[:2, 0] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    running = weights.double().cumsum(-1)
    expected = torch.searchsorted(running, uniforms * running[:, -1:], right=True)
    drawn = draw._inverse_cdf(weights, uniforms)
    assert drawn[2:].equal(expected[2:])
    assert (weights.gather(1, drawn) > 0).all()


def test_a_nucleus_of_any_size_is_sampled_whole(chat_model, monkeypatch):
    monkeypatch.setattr(draw, "_USUAL_NUCLEUS", 3)
    logits = {70 + i: -i / 100 for i in range(10)}
    actor = fix_logits(Actor(chat_model, "sampling.top_p=0.75"), logits)
    [group] = actor.sample(uneven_prompts(3), 40, [0])
    assert {token for rollout in group for token in rollout.actions} == set(range(70, 78))

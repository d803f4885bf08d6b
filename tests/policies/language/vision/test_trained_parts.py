"""The tower, the connector and the language model each train or stay frozen."""

import pytest
import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.pictures import Picture
from tests.support.language import perturbed
from tests.support.vision import mixed, prompt_of


@pytest.mark.parametrize("part", ["llm", "mlp", "vision"])
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen", 0),
        ("qwen", 4),
        ("qwen2", 4),
        ("qwen3", 0),
        ("qwen3", 4),
        ("smol", 0),
        ("smol", 4),
        pytest.param("real", 4, marks=pytest.mark.downloads),
    ],
)
def test_each_flag_moves_its_own_weights_and_no_others(make, media, family, lora, part):
    flags = [f"tune_mm_{name}={name == part}" for name in ("llm", "mlp", "vision")]
    actor = make(family, f"lora.r={lora}", *flags)
    before = {name: weight.detach().clone() for name, weight in actor.policy.named_parameters()}
    prompts = mixed(actor, media)[::3]
    actor.compute_logprobs(prompts, [[Rollout((70, 71))]] * 2).log_probs.sum().backward()
    torch.optim.SGD(actor.policy.parameters(), lr=0.1).step()
    moved = [
        name for name, weight in actor.policy.named_parameters() if not weight.equal(before[name])
    ]
    places = {
        "llm": (".language_model.", ".text_model.", ".lm_head."),
        "mlp": (".visual.merger.", ".visual.deepstack_merger_list.", ".connector."),
        "vision": (
            ".visual.blocks.",
            ".visual.patch_embed.",
            ".visual.pos_embed.",
            ".vision_model.",
        ),
    }
    assert moved
    assert all(any(place in name for place in places[part]) for name in moved)
    assert any("lm_head" in name for name in moved) == (part == "llm" and not lora)
    for merger in ("deepstack_merger_list.0", "deepstack_merger_list.1"):
        assert any(merger in name for name in moved) == (part == "mlp" and family == "qwen3")


@pytest.mark.parametrize(
    "family", ["qwen", "qwen2", "qwen3", "smol", pytest.param("real", marks=pytest.mark.downloads)]
)
def test_a_frozen_tower_runs_once_for_each_medium_in_a_step(make, media, family, monkeypatch):
    actor, runs, decoded, load = make(family, "media.cache_gb=0"), [], [], Picture.load
    core = actor.model.get_base_model().model
    (core.visual if "qwen" in family else core.vision_model).register_forward_hook(
        lambda *_: runs.append(1)
    )
    monkeypatch.setattr(Picture, "load", lambda self: decoded.append(self) or load(self))
    actor.freeze_reference()
    prompts = mixed(actor, media)[:4]  # two images, one of them twice, and a clip
    rollouts = actor.sample(prompts, 2, seeds=range(4))
    for prompt, group in zip(prompts, rollouts, strict=True):
        actor.compute_logprobs([prompt], [group]).log_probs.sum().backward()
    assert (len(runs), len(decoded)) == (3, 2)
    actor.sample([prompt_of(actor, image=media["b"])], 1, seeds=[0])
    assert len(actor.backend.encoder.cache._pinned) == 1


@pytest.mark.parametrize("family", ["qwen", "qwen3"])
def test_the_reference_has_its_own_connector(make, media, family):
    actor = make(family, "tune_mm_llm=false")
    prompts, rollouts = mixed(actor, media)[:1], [[Rollout((70, 71))]]
    before = actor.compute_logprobs(prompts, rollouts).log_probs
    actor.freeze_reference()
    after = perturbed(actor, 0.2).compute_logprobs(prompts, rollouts)
    gap = before - after.log_probs
    assert gap.abs().max() > 0.05
    torch.testing.assert_close(after.kl, gap.exp() - gap - 1, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_connector_alone_learns_to_tell_media_apart(make, media, family):
    actor = make(family, "lora.r=0", "tune_mm_llm=false")
    prompts = [prompt_of(actor, image=media[name]) for name in ("a", "b")]
    prompts += [prompt_of(actor, video=media[name]) for name in ("clip", "other")]
    # Each medium's token is to become likelier than the one of the other medium of its kind.
    rollouts = [[Rollout((right,)), Rollout((141 - right,))] for right in (70, 71, 70, 71)]
    optimizer = torch.optim.Adam(actor.policy.trainable_parameters(), lr=0.01)
    for _ in range(30):
        right, wrong = actor.compute_logprobs(prompts, rollouts).log_probs.view(4, 2).T
        optimizer.zero_grad()
        torch.nn.functional.softplus(wrong - right).sum().backward()
        optimizer.step()
    assert (right - wrong).min() > 0.5

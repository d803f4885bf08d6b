"""Media reach every pass, on either path."""

import pytest
import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from tests.support import vision
from tests.support.language import Actor, fix_logits, gradient, perturbed
from tests.support.vision import mixed, prompt_of

ALL_PARTS = "tune_mm_vision=true"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen", []),
        ("qwen", ["lora.r=0", ALL_PARTS, "execution.gradient_checkpointing=true"]),
        ("qwen", ["tune_mm_mlp=false"]),
        ("qwen2", []),
        ("qwen2", ["lora.r=0", ALL_PARTS, "media.size=56"]),
        ("qwen3", []),
        ("qwen3", ["lora.r=0", ALL_PARTS, "execution.gradient_checkpointing=true"]),
        ("qwen3", [ALL_PARTS, "tune_mm_mlp=false", "media.min_frames=5"]),
        (
            "qwen3",
            ["tune_mm_mlp=false", "media.size=48", "media.min_frames=1", "media.max_frames=1"],
        ),
        ("qwen3_moe", []),
        ("smol", [ALL_PARTS]),
        ("smol", ["media.size=64"]),  # cut into tiles
        pytest.param("real", [], marks=pytest.mark.downloads),
    ],
)
def test_fast_and_plain_agree_in_samples_log_probs_and_gradients(make, media, family, settings):
    results = []
    for attention, path in [("shared", PackedBackend), ("sdpa", HFBackend)]:
        exact = f"execution.attention={attention}", "model.dtype=float32"
        actor = perturbed(make(family, *exact, *settings), 0.01)
        assert isinstance(actor.backend, path)
        prompts = mixed(actor, media)[::3] if family == "real" else mixed(actor, media)
        rollouts = actor.sample(prompts, 2, seeds=range(len(prompts)))
        output = actor.compute_logprobs(
            prompts, [[first, Rollout(second.actions[:2])] for first, second in rollouts]
        )
        sampled = torch.tensor(
            [value for group in rollouts for rollout in group for value in rollout.log_probs]
        )
        results.append((rollouts, sampled, output.log_probs, gradient(actor, output)))
    fast, plain = results
    assert fast[0] == plain[0]
    torch.testing.assert_close(fast[1:3], plain[1:3], atol=1e-4, rtol=0)
    assert (fast[3] - plain[3]).norm() < 2e-4 * plain[3].norm()


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("qwen", "shared"),
        ("qwen", "sdpa"),
        ("qwen2", "shared"),
        ("qwen3", "shared"),
        ("smol", "sdpa"),
        pytest.param("real", "shared", marks=pytest.mark.downloads),
    ],
)
def test_other_media_change_the_samplers_the_policys_and_the_references_log_probs(
    make, media, family, attention
):
    actor = make(family, f"execution.attention={attention}")
    actor.freeze_reference()
    perturbed(actor, 0.01)

    def passes(prompt):
        [[rollout]], fixed = actor.sample([prompt], 1, seeds=[0]), [[Rollout((70, 71))]]
        output = actor.compute_logprobs([prompt], fixed)
        return torch.tensor(rollout.log_probs[:1]), output.log_probs, output.reference_log_probs

    for column, pair in {"image": ("a", "b"), "video": ("clip", "other")}.items():
        first, second = (passes(prompt_of(actor, **{column: media[name]})) for name in pair)
        assert all((a - b).abs().max() > 1e-3 for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("family", ["qwen", "qwen3", "smol"])
def test_the_model_is_told_the_real_time_between_frames(make, media, family):
    actor = make(family, "media.min_frames=5")
    quick, slow = (prompt_of(actor, video=media[name]) for name in ("clip", "slow"))
    inputs = actor.renderer.processor.inputs(slow.text, slow.media)
    if family == "qwen":  # two frames make a step, and the fifth is repeated
        assert (inputs["second_per_grid_ts"].tolist(), inputs["video_grid_thw"][0, 0]) == ([4], 3)
    elif family == "qwen3":  # each pair of frames is timed by its middle
        frames = f"<|vision_start|>{'<|video_pad|>' * 4}<|vision_end|>"
        clip = "".join(f"<{second}.0 seconds>{frames}" for second in (1, 5, 8))
        assert clip in actor.renderer.decode(inputs["input_ids"][0])
    else:
        assert "Frame from 00:08:" in actor.renderer.decode(inputs["input_ids"][0])
        assert inputs["pixel_values"].shape[1] == 5
    a, b = actor.compute_logprobs([quick, slow], [[Rollout((70,))]] * 2).log_probs
    assert (a - b).abs() > 1e-3


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_positions_left_by_generation_reach_no_other_batch(make, media, attention):
    actor = make("qwen", f"execution.attention={attention}")
    prompts = mixed(actor, media)[:2]
    before = actor.sample(prompts, 2, seeds=range(2))
    output = actor.compute_logprobs(prompts, before).log_probs
    actor.sample([prompt_of(actor, video=media["slow"])], 3, seeds=[0])
    assert actor.compute_logprobs(prompts, before).log_probs.equal(output)
    assert actor.sample(prompts[1:], 2, seeds=[1]) == before[1:]


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_a_placeholder_is_neither_sampled_nor_typed(make, media, attention):
    actor = fix_logits(make("qwen", f"execution.attention={attention}"), {5: 30, 6: 30, 70: 0})
    prompts = [prompt_of(actor, "a <|image_pad|><|vision_start|>", image=media["a"])]
    rollouts = actor.sample(prompts, 2, seeds=[0])
    assert set(rollouts[0][0].actions) == {70}
    assert (prompts[0].tokens.count(5), prompts[0].tokens.count(3)) == (1, 1)
    assert actor.compute_logprobs(prompts, rollouts).log_probs.isfinite().all()


def test_an_unknown_family_takes_the_plain_path(tmp_path, media):
    actor = Actor(vision.save_llava(tmp_path))
    prompts = [prompt_of(actor, image=media[name]) for name in "ab"]
    rollouts = actor.sample(prompts, 1, seeds=[0, 0])
    output = actor.compute_logprobs(prompts, rollouts)
    assert isinstance(actor.backend, HFBackend)
    assert output.log_probs[output.loss_mask].tolist() == pytest.approx(
        [x for [s] in rollouts for x in s.log_probs], abs=1e-4
    )
    assert rollouts[0][0].log_probs != rollouts[1][0].log_probs
    assert {part_of(name) for name in actor.strategy.state_dict()} == {"llm", "mlp"}


@pytest.mark.slow
def test_qwen3_5_reads_images_and_video_on_the_plain_path(make, media):
    actor = make("qwen3_5", "media.size=64")
    prompts = mixed(actor, media)[::3]
    rollouts = actor.sample(prompts, 1, seeds=[0, 1])
    output = actor.compute_logprobs(prompts, rollouts)
    assert isinstance(actor.backend, HFBackend)
    assert output.log_probs[output.loss_mask].tolist() == pytest.approx(
        [value for [rollout] in rollouts for value in rollout.log_probs], abs=1e-4
    )

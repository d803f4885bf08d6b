"""Media reach every pass, on either path, and are decoded and encoded once."""

from functools import partial

import peft
import pytest
import torch
import transformers

from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import chat_row
from lever_grpo.data.pictures import Picture
from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.recipes.model_source import ModelSource
from tests.support import vision
from tests.support.commands import composed
from tests.support.language import Actor, fix_logits, gradient, perturbed
from tests.support.vision import noise, prompt_of, write_image, write_video

ALL_PARTS = "tune_mm_vision=true"
# The real model, on small tiles and few frames, so that the tests stay quick.
SMALL = ("media.size=128", "media.min_frames=2", "media.max_frames=2", "sampling.max_new_tokens=3")
SAVERS = {
    "qwen2": vision.save_qwen2_vl,
    "qwen3": vision.save_qwen3_vl,
    "qwen3_moe": partial(vision.save_qwen3_vl, experts=4),
    "qwen3_5": vision.save_qwen3_5,
}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    sizes = {"a": (56, 56), "b": (56, 56), "wide": (140, 56)}
    files = {
        k: write_image(folder / f"{k}.png", i, size) for i, (k, size) in enumerate(sizes.items())
    }
    frames = [noise(i) for i in range(9)]
    files["clip"] = write_video(folder / "clip.mp4", frames[:5], seconds=[0, 1, 2, 3, 4])
    files["slow"] = write_video(folder / "slow.mp4", frames[:5], seconds=[0, 2, 4, 6, 8])
    files["other"] = write_video(folder / "other.mp4", frames[4:], seconds=[0, 1, 2, 3, 4])
    files["uneven"] = write_video(folder / "uneven.mp4", frames[:5], seconds=[0, 1, 7, 8, 9])
    files["long"] = write_video(folder / "long.mp4", frames[:5], seconds=[0, 40, 80, 120, 160])
    files["large"] = write_image(folder / "large.png", size=(640, 320))
    return files


@pytest.fixture(scope="module")
def make(qwen_vl, smol_vlm, tmp_path_factory):
    models = {"qwen": qwen_vl, "smol": smol_vlm, "real": vision.REAL}

    def make(family, *overrides):
        if family not in models:
            models[family] = SAVERS[family](tmp_path_factory.mktemp(family))
        # Qwen3.5 loads as a text model, unless the rows have media or it starts from a processor.
        start = models[family] if family == "qwen3_5" else None
        return Actor(models[family], *SMALL * (family == "real"), *overrides, start=start)

    return make


def mixed(actor, media):
    return [
        prompt_of(actor, image=media["a"]),
        prompt_of(actor, "buy biga"),
        prompt_of(actor, "get <image> or <image>?", images=[media["wide"], media["a"]]),
        prompt_of(actor, video=media["clip"]),
        prompt_of(actor, image=media["b"]),
        prompt_of(actor, "<video> or <video>?", videos=[media["uneven"], media["other"]]),
    ]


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


def measured(actor, prompt):
    """Return the size that the start-up check finds for a prompt's one medium."""
    [size] = actor.renderer.processor.measure_all([chat_row("?", media=prompt.media)]).values()
    return size


@pytest.mark.parametrize(
    ("family", "size", "seen_size", "tokens"),
    [
        ("qwen2", 120, (168, 84), 18),
        ("qwen3", 140, (192, 96), 18),
        ("qwen3_5", 140, (192, 96), 18),
        ("qwen3", "null", (256, 128), 32),
    ],
)
def test_media_size_gives_the_seen_size(make, media, family, size, seen_size, tokens):
    actor = make(family, f"media.size={size}")
    assert measured(actor, prompt_of(actor, image=media["large"])) == (tokens, seen_size)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_media_size_bounds_each_frame_in_training_and_in_the_export(make, media, family, tmp_path):
    actor = make(family, "media.size=96", "media.min_frames=8")
    actor.policy.export(tmp_path)
    exported = transformers.AutoProcessor.from_pretrained(tmp_path).video_processor
    for count in (2, 8):
        prompt = prompt_of(actor, video=[media["large"]] * count)
        width, height = measured(actor, prompt).seen_size
        assert (width, height) == {"qwen2": (112, 56), "qwen3": (128, 64)}[family]
        frames = torch.zeros(count, 3, 320, 640, dtype=torch.uint8)
        [grid] = exported([frames], do_sample_frames=False)["video_grid_thw"].tolist()
        assert grid == [count // 2, height // exported.patch_size, width // exported.patch_size]


def test_longer_timestamps_are_counted_in_a_clip_of_the_same_shape(make, media):
    actor = make("qwen3", "media.min_frames=5")
    short, long = (prompt_of(actor, video=media[name]) for name in ("clip", "long"))
    # The timestamps are 0.5, 2.5 and 4.0 against 20.0, 100.0 and 160.0, at a token for each byte.
    assert measured(actor, long).tokens - measured(actor, short).tokens == 5
    [expanded] = actor.backend.encoder.expand_placeholders([long]).prompts
    assert 0 <= len(long.tokens) - 1 + measured(actor, long).tokens - len(expanded) <= 2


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


@pytest.mark.downloads
def test_an_sft_target_continues_the_real_template(media):
    renderer = ModelSource(composed("experiment=custom", "model=smolvlm2_256m"), None).renderer
    turns = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in [("user", "Hi"), ("assistant", "Red")]
    ]
    whole = renderer.tokenizer(renderer.processor.hf_processor.apply_chat_template(turns)).input_ids
    assert (
        list(renderer.encode_prompt(turns[:1]) + renderer.encode_completion(turns[:1], "Red"))
        == whole[:-1]
    )


@pytest.mark.parametrize("family", ["qwen", "qwen2", "qwen3", "smol"])
def test_plain_peft_and_the_exported_processor_give_the_policys_log_probs(
    make, media, family, tmp_path
):
    actor = perturbed(make(family, f"media.size={56 if 'qwen' in family else 16}"))
    [rollout] = actor.greedy([prompt_of(actor, image=media["wide"])])
    actor.policy.export(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    parts = [{"type": "image", "image": media["wide"]}, {"type": "text", "text": "get it"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(
        text=text, images=[media["wide"]], add_special_tokens=False, return_tensors="pt"
    )
    logits = peft.AutoPeftModel.from_pretrained(tmp_path)(**inputs).logits[0, -1]
    assert logits.log_softmax(-1)[rollout.actions[0]].item() == pytest.approx(
        rollout.log_probs[0], abs=1e-4
    )

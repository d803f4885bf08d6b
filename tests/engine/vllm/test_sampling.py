"""The server's rollouts against the local sampler's and the trainer's."""

import time
from contextlib import contextmanager

import pytest
import torch

from lever_grpo.engine.finished import serving
from lever_grpo.engine.protocol import first_action_probes
from lever_grpo.errors import UserError
from lever_grpo.recipes.language import make_runner
from tests.support import vision
from tests.support.commands import composed
from tests.support.language import Actor, perturbed, prompts_of
from tests.support.vllm.servers import Proxy, running_server, with_wider_heads

pytestmark = pytest.mark.slow


@contextmanager
def both_samplers(model, url, *overrides):
    """Yield a policy with moved weights and its local sampler, and a server's environment."""
    actor = perturbed(Actor(model, *overrides))
    settings = (f"model.name={model}", "sampling.max_new_tokens=8", *overrides)
    config = composed("experiment=custom", *settings, "sampler=vllm", f"sampler.base_url={url}")
    runner = make_runner(config, actor.policy)
    with serving(runner.sampler, actor.policy, []):
        yield actor, runner


def largest_gap(actor, prompts, groups):
    """Return the largest gap between the sampler's and the trainer's log-prob of any one token."""
    with torch.no_grad():
        output = actor.compute_logprobs(prompts, groups)
    sampled = [x for group in groups for rollout in group for x in rollout.log_probs]
    return (output.log_probs[output.loss_mask] - torch.tensor(sampled)).abs().max()


@pytest.mark.parametrize("setting", ["lora.r=4", "lora.r=0", "sampling.temperature=0.7"])
def test_every_tokens_log_prob_is_the_trainers(served_model, server_url, setting):
    with both_samplers(served_model, server_url, setting) as (actor, runner):
        groups = runner.rollouts(prompts := prompts_of(actor), 6, [7, 8, 2**63 + 9, 10])
    assert largest_gap(actor, prompts, groups) < 1e-3
    assert all(len(set(group)) > 1 for group in groups)


@pytest.mark.parametrize(
    "settings",
    [
        "sampling.max_new_tokens=20 sampling.presence_penalty=2",
        "sampling.max_new_tokens=20 sampling.frequency_penalty=-0.5",
        "sampling.stop=[a,e,o,i]",
        "sampling.stop=[a,e,o,i,t,s]",
        "sampling.stop=[a,e,o,i,t,s] sampling.min_new_tokens=7",
    ],
)
def test_a_setting_gives_the_local_samplers_greedy_rollouts(served_model, server_url, settings):
    with both_samplers(served_model, server_url, *settings.split()) as (actor, runner):
        remote = runner.greedy(prompts := prompts_of(actor))
    assert remote == actor.greedy(prompts)
    plain = perturbed(Actor(served_model, f"sampling.max_new_tokens={actor.policy.max_actions}"))
    assert remote != plain.greedy(prompts)


@pytest.mark.parametrize("setting", ["sampling.top_p=1e-4", "sampling.top_k=1", "sampling.min_p=1"])
def test_the_narrowest_cut_leaves_the_greedy_rollout(served_model, server_url, setting):
    with both_samplers(served_model, server_url, setting) as (actor, runner):
        groups = runner.rollouts(prompts := prompts_of(actor), 2, range(4))
    assert groups == [[rollout] * 2 for rollout in actor.greedy(prompts)]


def test_a_probe_of_the_server_takes_one_request_for_each_prompt(served_model, proxy):
    with both_samplers(served_model, proxy.url) as (actor, runner):
        groups = actor.sample(prompts := prompts_of(actor), 2, range(4))
        probes = list(map(first_action_probes, groups))
        scores = runner.sampler.score(prompts, probes)
    assert sum("token_ids" in body for _, body in proxy.requests) == len(prompts)
    assert max(map(len, scores)) == 8
    expected = actor.compute_logprobs(prompts, probes).log_probs.flatten().tolist()
    assert [x for score in scores for x in score] == pytest.approx(expected, abs=1e-3)


def test_the_least_length_holds(served_model, server_url):
    for least, has_short in ((0, True), (8, False)):
        settings = ("sampling.temperature=2", f"sampling.min_new_tokens={least}")
        with both_samplers(served_model, server_url, *settings) as (actor, runner):
            groups = runner.rollouts(prompts_of(actor), 50, range(4))
        rollouts = [rollout for group in groups for rollout in group]
        assert any(len(x.actions) < 8 for x in rollouts) == has_short
        assert all(x.truncated != (x.actions[-1] in actor.renderer.end_ids) for x in rollouts)


@pytest.fixture(scope="module", params=["qwen_vl", "qwen3_vl", "smol_vlm"])
def vision_server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = with_wider_heads(getattr(vision, f"save_{request.param}")(folder / "model"))
    with running_server(model, folder, has_media=True) as url:
        yield model, url


@pytest.mark.parametrize("setting", ["tune_mm_mlp=true", "lora.r=0"])
def test_images_and_a_clip_arrive(vision_server, tmp_path, setting):
    images = [vision.write_image(tmp_path / f"{i}.png", i, (56 * i + 56, 56)) for i in range(2)]
    frames = [vision.noise(seed, (64, 64)) for seed in range(8)]
    clips = [vision.write_video(tmp_path / f"{i}.mp4", frames[::i]) for i in (1, -1)]
    media = [{"images": images}, {"images": images[::-1]}, *({"video": clip} for clip in clips), {}]
    with both_samplers(*vision_server, setting) as (actor, runner):
        prompts = [vision.prompt_of(actor.policy, **columns) for columns in media]
        rollouts = runner.greedy(prompts)
        scores = runner.sampler.score(prompts, [rollouts[:1]] * len(prompts))
    assert rollouts == actor.greedy(prompts)
    with torch.no_grad():
        expected = actor.compute_logprobs(prompts, [rollouts[:1]] * len(prompts)).log_probs
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-3, rtol=0)
    assert torch.pdist(expected, torch.inf).min() > 0.01  # so each medium's pixels matter


def test_a_vision_adapter_gets_images_and_clips_apart(vision_server, tmp_path):
    def arrive(route, body):
        if "token_ids" in body:
            in_server.append(tuple(body["token_ids"]))
            together.append({*in_server})
            time.sleep(0.2)

    def leave(route, reply):
        if "choices" in reply:
            in_server.pop()

    image = {"images": [vision.write_image(tmp_path / "a.png")]}
    clip = {"video": vision.write_video(tmp_path / "a.mp4", [vision.noise(0, (64, 64))] * 8)}
    in_server, together = [], []
    with (
        Proxy(vision_server[1]) as proxy,
        both_samplers(vision_server[0], proxy.url, "tune_mm_mlp=true") as (actor, runner),
    ):
        proxy.before, proxy.after = arrive, leave
        runner.greedy([vision.prompt_of(actor.policy, **columns) for columns in (image, clip) * 2])
    assert list(map(len, together)) == [1] * 4
    assert together[0] == together[2] != together[1] == together[3]


def test_a_server_that_normalises_pixels_itself_is_refused(vision_server):
    def switch_on(route, reply):
        if route.startswith("/server_info"):
            media = reply["vllm_config"]["model_config"]["multimodal_config"]
            assert media["mm_device_do_normalize"] is False
            media["mm_device_do_normalize"] = True

    with Proxy(vision_server[1]) as proxy:
        proxy.after = switch_on
        with (
            pytest.raises(UserError, match=r"(?s)a second time.*--no-mm-device-do-normalize"),
            both_samplers(vision_server[0], proxy.url),
        ):
            pass


def test_the_doctor_finds_a_dropped_image(vision_server, train, stopped, chat_files, tmp_path):
    rows = [f"what is {i}?,{vision.write_image(tmp_path / f'{i}.png', i)}" for i in range(12)]
    (tmp_path / "rows.csv").write_text("\n".join(["prompt,image", *rows]))
    settings = f"""experiment=custom model.name={vision_server[0]} data.train={tmp_path}/rows.csv
        reward.functions=[{chat_files}/own.py:even] sampling.max_new_tokens=4 grpo.max_steps=2
        grpo.group_size=2 grpo.lr=0.01""".split()
    with Proxy(vision_server[1]) as proxy:
        assert not train(*settings, *proxy.overrides).findings("stop")
        proxy.before = lambda route, body: (
            body.update(features=None) if "features" in body else None
        )
        run = stopped("media_ignored", *settings, *proxy.overrides)
    assert "from the sampler." in run.findings()["media_ignored"]

"""What only a GPU can show."""

import gc
import importlib.util
from itertools import product

import pytest
import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import Prompt
from tests.support import models, vision
from tests.support.commands import Run, command, finish, read_lines, start
from tests.support.episodes import GAME
from tests.support.language import Actor, gradient, perturbed, prompts_of
from tests.support.ranks import STRATEGIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = "trainer=gpu"
# A tiny random model's adapter learns the letters only of answers this short.
LEARNABLE = ("sampling.max_new_tokens=2", "grpo.group_size=16")
ADAPTER = "lora.r=8 lora.targets=all-linear"
TOLERANCES = [("float32", 2e-3), ("bfloat16", 0.15)]


def assert_learned(run):
    """Assert that the run's last rewards are well above its first."""
    rewards = run.curve("reward/mean")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("family", ["chat_model", "qwen_vl", "smol_vlm"])
def test_fast_and_plain_agree(request, family, dtype, tolerance, tmp_path):
    model, results, samples = request.getfixturevalue(family), [], None
    clip = vision.write_video(tmp_path / "a.mp4", [vision.noise(n) for n in range(6)])
    media = [{"image": vision.write_image(tmp_path / "a.png")}, {"video": clip}]
    for attention in ("shared", "sdpa"):
        settings = (f"model.dtype={dtype}", f"execution.attention={attention}")
        actor = perturbed(Actor(model, *settings, device="cuda"), 0.01)
        assert isinstance(actor.backend, PackedBackend) == (attention == "shared")
        prompts = [vision.prompt_of(actor, text) for text in ("get", "fix the old thing")]
        prompts += [vision.prompt_of(actor, **medium) for medium in media if family != "chat_model"]
        samples = samples or actor.sample(prompts, 4, seeds=range(len(prompts)))
        scores = actor.compute_logprobs(prompts, samples)
        results.append((scores.log_probs[scores.loss_mask], gradient(actor, scores)))
    (fast, fast_gradient), (plain, plain_gradient) = results
    sampled = torch.tensor(
        [value for group in samples for rollout in group for value in rollout.log_probs]
    )
    assert (fast - plain).abs().mean() < tolerance
    assert (sampled.cuda() - plain).abs().mean() < tolerance
    assert (fast_gradient - plain_gradient).norm() < 2 * tolerance * plain_gradient.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("family", ["Mistral", "Gemma3Text"])
def test_sliding_windows_agree_with_the_plain_path(family, dtype, tolerance, tmp_path):
    """The prompts and the completions are both longer than the window."""
    mixed = {"layer_types": ["sliding_attention", "full_attention"]} if "Gemma" in family else {}
    model = models.save_chat(tmp_path, family, sliding_window=6, **mixed)
    settings = (f"model.dtype={dtype}", "sampling.max_new_tokens=40", "sampling.min_new_tokens=20")
    fast, plain = (
        perturbed(Actor(model, *settings, f"execution.attention={name}", device="cuda"), 0.01)
        for name in ("shared", "sdpa")
    )
    assert isinstance(fast.backend, PackedBackend)
    prompts = prompts_of(fast)
    samples = fast.sample(prompts, 4, seeds=range(len(prompts)))
    scores, expected = (actor.compute_logprobs(prompts, samples) for actor in (fast, plain))
    sampled = [value for group in samples for rollout in group for value in rollout.log_probs]
    mask = expected.loss_mask
    for log_probs in (scores.log_probs[mask], torch.tensor(sampled, device="cuda")):
        assert (log_probs - expected.log_probs[mask]).abs().mean() < tolerance
    plain_gradient = gradient(plain, expected)
    assert (gradient(fast, scores) - plain_gradient).norm() < 2 * tolerance * plain_gradient.norm()


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_gradients_are_finite_at_lengths_of_64_modulo_128(attention, tmp_path):
    """cuDNN's attention with a mask has given NaN there: PyTorch's issue 196678."""
    model = models.save_chat(tmp_path, head_dim=128)
    settings = ("model.dtype=bfloat16", "sampling.max_new_tokens=320")
    actor = perturbed(Actor(model, *settings, f"execution.attention={attention}", device="cuda"))
    tokens = tuple(range(20, 340))
    # Paths differ in whether they run the last token, so the neighbouring lengths are tried too.
    for prompt, completion, extra in product([64, 128], [64, 128, 192], [-1, 0, 1]):
        prompts = [Prompt(id=0, tokens=tokens[:prompt]), Prompt(id=1, tokens=tokens[7:40])]
        group = [Rollout(tokens[: completion + extra]), Rollout(tokens[5:30])]
        values = gradient(actor, actor.compute_logprobs(prompts, [group, group]))
        assert values.isfinite().all(), (prompt, completion + extra)
        assert values.any()


@pytest.mark.parametrize("more", [ADAPTER, "lora.r=0"])
def test_a_chat_model_learns_in_float16(train, chat_task, more):
    settings = (*LEARNABLE, *more.split(), "model.dtype=float16", "grpo.max_steps=40")
    assert_learned(train(*chat_task, GPU, *settings))


def test_a_chat_model_learns_on_a_base_of_4_bits(train, chat_task, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = models.save_chat(tmp_path, hidden_size=64, head_dim=16)  # whole blocks of 64 weights
    settings = (f"model.name={model}", "model.quantization=nf4", "grpo.max_steps=40")
    assert_learned(train(*chat_task, GPU, *LEARNABLE, *ADAPTER.split(), *settings))


def test_a_run_stays_within_a_small_memory_limit(train, chat_task, tmp_path):
    """One pass over the step's 32,768 tokens would keep over 3 GB in the MLPs alone."""
    model = models.save_chat(
        tmp_path, hidden_size=128, intermediate_size=4096, num_hidden_layers=4, head_dim=32
    )
    shape = ["grpo.prompts_per_step=16", "grpo.group_size=8", "grpo.max_steps=2"]
    shape += ["sampling.min_new_tokens=256", "sampling.max_new_tokens=256"]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run = train(*chat_task, GPU, f"model.name={model}", *shape, "execution.memory_gb=3")
    assert torch.cuda.max_memory_reserved() < 3e9
    assert run.summary["status"] == "finished"
    assert all(norm > 0 for norm in run.curve("grad_norm"))


@pytest.mark.parametrize("more", [ADAPTER, "lora.r=0 execution.gradient_checkpointing=true"])
def test_a_chat_model_learns_in_bfloat16_resumes_and_predicts(
    train, chat_task, chat_files, more, tmp_path
):
    run = train(*chat_task, GPU, *LEARNABLE, *more.split(), "sft.max_steps=1", "grpo.max_steps=5")
    command("train", f"resume={run.path}", GPU, "grpo.max_steps=40")
    assert_learned(run)
    files = (f"input={chat_files}/rest.jsonl", f"output={tmp_path}/out.jsonl")
    command("predict", f"run={run.path}", "trainer.accelerator=gpu", *files)
    assert len(read_lines(tmp_path / "out.jsonl")) == 40


def test_the_selector_learns(train, text_task):
    pytest.importorskip("openai")  # for its reader
    online = ("rce.epochs=2", "rce.lr=1e-3", "grpo.lr=3e-3", "grpo.online_steps=10")
    scores = train(*text_task, GPU, *online).summary["eval"]
    assert scores["grpo"]["accuracy"] > scores["similarity"]["accuracy"] + 0.3


def test_the_doctor_estimates_gpu_memory(chat_task, tmp_path):
    command("doctor", *chat_task, GPU, f"hydra.run.dir={tmp_path}")
    assert Run(tmp_path).summary["estimate"]["gigabytes"]["GPU memory"] > 0


@pytest.mark.parametrize("lora", ["lora.r=8", "lora.r=0"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_learns_in_bfloat16_and_resumes(chat_task, strategy, lora, tmp_path):
    """On every GPU that there is."""
    if "deepspeed" in STRATEGIES[strategy] and not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    devices = (*STRATEGIES[strategy].split(), f"trainer.devices={torch.cuda.device_count()}")
    lora = ADAPTER if lora == "lora.r=8" else lora
    settings = (*chat_task, *devices, *LEARNABLE, *lora.split(), "sft.max_steps=1", "logger=none")
    finish(start("train", *settings, "grpo.max_steps=5", f"hydra.run.dir={tmp_path}"))
    finish(start("train", f"resume={tmp_path}", "grpo.max_steps=40"))
    assert_learned(Run(tmp_path))


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_episodes_are_trained_on_as_they_were_sampled(train, chat_model, dtype, tolerance):
    run = train(*GAME, GPU, f"model.name={chat_model}", f"model.dtype={dtype}", "grpo.max_steps=2")
    assert min(run.curve("episode/turns")) > 1.5
    assert max(run.curve("logprob_gap")) < tolerance

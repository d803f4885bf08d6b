"""Batches fit the memory that is named, and shrink when the device has less."""

import itertools
import platform
import random
import re
import subprocess
import sys

import pytest
import torch
import transformers

from lever_grpo.commands.components import build_components
from lever_grpo.commands.memory_count import count_memory
from lever_grpo.core.rollouts import Group, Rollout
from lever_grpo.data.pictures import picture_of
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.policy import Prompt
from lever_grpo.policies.micro_batches import micro_batches
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.runtime import allocator
from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.training.memory.tracker import LiveBytes
from lever_grpo.training.memory.worst_case import run_worst_case
from tests.support import models, vision
from tests.support.commands import command, composed, refusal
from tests.support.language import Actor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "head_dim": 32}
    return models.save_chat(tmp_path_factory.mktemp("deep"), **sizes, max_position_embeddings=2**17)


def config_of(model, *overrides):
    return composed("experiment=custom", f"model.name={model}", *overrides)


def counted(model, *overrides, prompt_tokens=100):
    config = config_of(model, *overrides)
    return count_memory(config, ModelSource(config, None), prompt_tokens).gigabytes


@pytest.mark.parametrize(
    ("gigabytes", "prompt_tokens", "settings"),
    [
        (3.0, 100, "sampling.max_new_tokens=4096"),
        (3.0, 100, "sampling.max_new_tokens=4096 execution.attention=sdpa"),
        (3.0, 100, "sampling.max_new_tokens=30000 lora.r=0"),
        (3.0, 9000, "sampling.max_new_tokens=64"),
        (1.6, 100, "sampling.max_new_tokens=1500 trainer=cpu"),
    ],
)
def test_the_largest_batches_fit_and_use_the_memory(deep_model, gigabytes, prompt_tokens, settings):
    overrides = (f"execution.memory_gb={gigabytes}", "grpo.prompts_per_step=16", *settings.split())
    peak = max(counted(deep_model, *overrides, prompt_tokens=prompt_tokens).values())
    assert 1 + (gigabytes - 1) / 4 < peak < 0.9 * gigabytes


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_count_without_weights_is_what_real_tensors_take(deep_model, checkpointing):
    settings = ("sampling.max_new_tokens=200", "trainer=cpu", "execution.memory_gb=8")
    settings += (f"execution.gradient_checkpointing={checkpointing}",)
    actor = Actor(deep_model, *settings)
    real = run_worst_case(actor.policy, actor.strategy, config_of(deep_model, *settings), 100)
    for phase, gigabytes in counted(deep_model, *settings).items():
        of_tensors = gigabytes * 1e9 - actor.policy.memory.uncounted(phase)
        assert of_tensors == pytest.approx(real[phase], rel=0.05)


@pytest.mark.parametrize("limit", [150, 1000])
def test_the_count_is_what_uneven_answers_take_at_their_worst(deep_model, limit):
    settings = (f"sampling.max_new_tokens={limit}", "trainer=cpu", "execution.memory_gb=1.6")
    actor, rng = Actor(deep_model, *settings), random.Random(0)
    plan = actor.policy.memory
    count = counted(deep_model, *settings, prompt_tokens=40)["update"] * 1e9
    steps = [
        [
            Group(Prompt(id=i, tokens=(20 + i,) * 40), [Rollout((9,) * n) for n in lengths], [])
            for i in range(4)
            for lengths in [[min(int(rng.expovariate(4 / limit)) + 1, limit) for _ in range(8)]]
        ]
        for _ in range(20)
    ]
    parts = [
        x for step in steps for x in micro_batches(step, plan.micro_batch_limit(step, None), 0, 1)
    ]
    part = max(parts, key=lambda x: plan.estimate_pass(x.examples, x.rollouts))
    with LiveBytes(actor.policy.parameters()) as tracker:
        weights = tracker.live
        actor.compute_logprobs(part.examples, part.rollouts).log_probs.sum().backward()
    in_pass = count - plan.uncounted("update") - plan.resident
    assert 0.9 * in_pass < tracker.peak - weights < 1.02 * in_pass


def test_a_reward_model_is_counted_from_its_config(deep_model, tmp_path):
    judge = transformers.AutoConfig.from_pretrained(deep_model, num_labels=1, vocab_size=4_000_000)
    judge.save_pretrained(tmp_path)
    settings = ("execution.memory_gb=24", "sampling.max_new_tokens=16")
    alone = counted(deep_model, *settings)
    beside = counted(deep_model, *settings, f"reward.functions=[hf:{tmp_path}]")
    for phase, gigabytes in alone.items():
        assert beside[phase] - gigabytes == pytest.approx(4e6 * 128 * 2 / 1e9, rel=0.1)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("model", ["qwen_vl", "smol_vlm"])
def test_a_vision_tower_takes_about_what_the_plan_sets_aside(request, model, is_trained):
    config = config_of(request.getfixturevalue(model), f"tune_mm_vision={is_trained}")
    policy = ModelSource(config, None, has_media=True).policy(torch.device("cpu"))
    encoder, tower = policy.backend.encoder, policy.memory.costs.tower
    inputs = encoder.processor.inputs(
        encoder.processor.placeholders["image"], [picture_of(vision.noise(0, (168, 168)))]
    )
    with LiveBytes([*policy.parameters(), *inputs.values()]) as tracker:
        before = tracker.live
        states = encoder.family.run_tower(policy.backend.model, inputs)
        tokens = len(encoder.family.run_connector(policy.backend.model, states))
    planned = tokens * (tower.layer + tower.in_training(recompute=False))
    assert planned / 3 < tracker.peak - before < planned


@pytest.mark.parametrize(("gigabytes", "is_tight"), [(1.6, True), (16, False)])
def test_a_tight_budget_on_a_cpu_has_freed_tensors_returned(
    chat_task, deep_model, monkeypatch, gigabytes, is_tight
):
    calls, settings = [], (f"execution.memory_gb={gigabytes}", "sampling.max_new_tokens=1500")
    monkeypatch.setattr(allocator, "return_freed_tensors", lambda: calls.append("returned"))
    monkeypatch.setattr(allocator, "keep_freed_tensors", lambda: calls.append("kept"))
    config = composed(*chat_task, f"model.name={deep_model}", *settings)
    build_components(config, torch.device("cpu"))
    assert calls == ["returned" if is_tight else "kept"]


HOLES = """
import numpy, psutil, sys
from lever_grpo.runtime import allocator

if sys.argv[1] == "returned":
    allocator.return_freed_tensors()
numpy.ones(3_000_000)  # after freeing this, glibc puts smaller arrays in its heap
before = psutil.Process().memory_info().rss
kept = [numpy.ones(250_000) for _ in range(100)][1::2]
print((psutil.Process().memory_info().rss - before) / sum(x.nbytes for x in kept))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is changed")
@pytest.mark.parametrize(("mode", "times_the_arrays"), [("kept", 2), ("returned", 1)])
def test_returning_them_leaves_no_holes_in_memory(mode, times_the_arrays):
    growth = float(subprocess.check_output([sys.executable, "-c", HOLES, mode]))
    assert growth == pytest.approx(times_the_arrays, rel=0.2)


FAULTS = """
import resource, sys
from lever_grpo.runtime import allocator

if sys.argv[1] == "kept":
    allocator.keep_freed_tensors()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2_000_000 for _ in range(50)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is changed")
def test_keeping_them_spares_a_later_pass_its_page_faults():
    commands = ([sys.executable, "-c", FAULTS, mode] for mode in ("kept", "default"))
    kept, default = (int(subprocess.check_output(command)) for command in commands)
    assert kept < default / 10


def test_four_bits_are_counted_as_such(deep_model):
    whole, quantised = (
        counted(deep_model, "execution.memory_gb=24", f"model.quantization={name}")["sampling"]
        for name in ("null", "nf4")
    )
    linear_weights = 12 * (3 * 128 * 512 + 2 * 128 * 128 + 2 * 128 * 64)
    assert (whole - quantised) * 1e9 == pytest.approx(linear_weights * (2 - 0.516), rel=0.05)


def test_checkpointing_turns_itself_on_when_needed_and_explicit_settings_win(deep_model):
    def passes(length, *overrides):
        plan = Actor(deep_model, "execution.memory_gb=1.6", *overrides).policy.memory
        groups = [Group(Prompt(id=0, tokens=(9,) * 20), [Rollout((9,) * length)] * 8, [])]
        size = plan.config.optimizer.micro_batch_size
        parts = micro_batches(groups, plan.micro_batch_limit(groups, size), 0, 1)
        return {(len(part.rows), plan.recomputes(part.examples, part.rollouts)) for part in parts}

    assert passes(50) == {(8, False)}
    assert passes(4000) == {(1, True)}
    assert passes(4000, "execution.gradient_checkpointing=false") == {(1, False)}
    assert passes(4000, "optimizer.micro_batch_size=4") == {(4, True)}
    assert passes(50, "execution.gradient_checkpointing=true") == {(8, True)}


def test_a_pool_too_small_for_a_groups_limit_gives_the_same_result(deep_model):
    settings = ("sampling.max_new_tokens=20000", "sampling.stop=[a,e,i,o,u,t,n]")
    roomy, tight = (Actor(deep_model, *settings, f"execution.memory_gb={gb}") for gb in (20, 1.8))
    pages = [actor.policy.memory.sampling_limits().pages for actor in (tight, roomy)]
    assert pages[0] < 8 * 20000 / 16 < pages[1]
    prompts = [Prompt(id=i, tokens=(20 + i,) * 5) for i in range(2)]
    assert tight.sample(prompts, 8, [0, 1]) == roomy.sample(prompts, 8, [0, 1])


def test_the_doctor_says_whether_a_card_fits_and_needs_no_weights(chat_task, tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 200_000}  # 10 GB in bfloat16
    config = models.save_chat(tmp_path / "model") / "config.json"
    for key, size in sizes.items():
        config.write_text(re.sub(f'"{key}": \\d+', f'"{key}": {size}', config.read_text()))
    (tmp_path / "model" / "model.safetensors").unlink()
    line = (*chat_task, f"model.name={tmp_path}/model", f"hydra.run.dir={tmp_path}/out")
    command("doctor", *line, "execution.memory_gb=24")
    assert "The run fits 24 GB. On a GPU" in capsys.readouterr().err
    message = refusal("doctor", *line, "execution.memory_gb=10")
    assert "does not fit 10 GB" in message
    assert "model.quantization=nf4" in message
    assert "is fixed at" not in message
    fixed = refusal("doctor", *line, "execution.memory_gb=10", "optimizer.micro_batch_size=8")
    assert "optimizer.micro_batch_size is fixed at 8" in fixed
    command("doctor", *line, "execution.memory_gb=10", "model.quantization=nf4")


def test_a_run_that_cannot_fit_is_refused_before_it_starts(chat_task, tmp_path):
    line = (*chat_task, "lora.r=0", "execution.memory_gb=0.5", f"hydra.run.dir={tmp_path}")
    assert re.search("One sample .* needs about .* Try lora.r=16", refusal("train", *line))


@pytest.fixture
def small_device(monkeypatch):
    """Make passes of more than so many rows run out of memory, once a first step has been made."""

    def limit(sampled, trained):
        def step(strategy):
            steps.append(strategy.lr)
            return take_step(strategy)

        def decode(runner, sequences, *arguments):
            if steps and len(sequences) > sampled:
                raise torch.OutOfMemoryError("planted")
            return sample(runner, sequences, *arguments)

        def compute_logprobs(backend, prompts, completions, *arguments):
            output = compute(backend, prompts, completions, *arguments)
            if steps and output.log_probs.requires_grad and sum(map(len, completions)) > trained:
                output.log_probs.sum().backward()  # which leaves a gradient behind
                torch.empty(2**60, dtype=torch.uint8)
            return output

        steps = []
        monkeypatch.setattr(TrainStrategy, "step", step)
        monkeypatch.setattr(ModelRunner, "decode", decode)
        monkeypatch.setattr(PackedBackend, "compute_logprobs", compute_logprobs)

    take_step, sample = TrainStrategy.step, ModelRunner.decode
    compute = PackedBackend.compute_logprobs
    return limit


@pytest.mark.parametrize("sizes", ["", "optimizer.micro_batch_size=16 sampling.batch_size=16"])
def test_running_out_of_memory_repeats_the_step_with_the_same_result(
    train, chat_task, small_device, sizes, capsys
):
    settings = (*chat_task, "doctor.enabled=false", *sizes.split())
    roomy = train(*settings)
    small_device(sampled=2, trained=3)
    shrunk, printed = train(*settings), capsys.readouterr().err
    assert "Sampling ran out of memory" in printed
    assert "The update ran out of memory" in printed
    assert shrunk.curve("reward/mean") == roomy.curve("reward/mean")
    assert shrunk.curve("grad_norm") == pytest.approx(roomy.curve("grad_norm"), rel=1e-3)


def test_a_resume_keeps_the_shrunken_batches(train, chat_task, small_device, monkeypatch):
    runs = []
    for steps in (4, 2):
        small_device(sampled=2, trained=3)
        runs.append(train(*chat_task, "doctor.enabled=false", f"grpo.max_steps={steps}"))
    monkeypatch.undo()
    command("train", f"resume={runs[1].path}", "grpo.max_steps=4")
    assert runs[1].curve("engine/decode_steps") == runs[0].curve("engine/decode_steps")
    assert runs[1].last_weights().equal(runs[0].last_weights())


@pytest.mark.parametrize(("phase", "rows"), [("sampling", (0, 99)), ("update", (99, 0))])
def test_what_cannot_shrink_gets_one_message(chat_task, small_device, phase, rows, tmp_path):
    small_device(*rows)
    line = (*chat_task, "doctor.enabled=false", "logger=none", f"hydra.run.dir={tmp_path}")
    assert f"The {phase} ran out of memory on a single sample. Try" in refusal("train", *line)


def test_float16_keeps_a_small_gradient_and_repeats_a_step_that_overflows(train, chat_task):
    """A task weight of 1e-8 makes each token's gradient as small as a vast step would."""
    settings = (
        *chat_task,
        "sft.max_steps=2",
        "grpo.max_steps=0",
        "sft.lr=1e-6",
        "doctor.enabled=false",
    )
    norms = {}
    for dtype, weight in itertools.product(("float32", "float16"), (1e-8, 100)):
        run = train(*settings, f"model.dtype={dtype}", f"+tasks.main.weight={weight}")
        norms[dtype, weight] = run.curve("grad_norm", "pretrain")
    for weight in (1e-8, 100):
        assert norms["float16", weight] == pytest.approx(norms["float32", weight], rel=0.02, abs=0)
    saved = torch.load(run.path / "checkpoints" / "pretrain.pt")
    assert 1 <= saved["loss_scale"] < 2**16

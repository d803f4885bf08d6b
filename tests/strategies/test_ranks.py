"""Two CPU ranks, under each strategy, against one process."""

import itertools
import json
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import planted, vision
from tests.support.commands import Run, command, refusal
from tests.support.models import save_chat
from tests.support.ranks import STRATEGIES

pytestmark = pytest.mark.slow

SHARDED = ["fsdp", "zero2", "zero3"]
REWARD_FUNCTIONS = """
import os, signal

def letters(completions, tied=(), **_):
    texts = [reply[0]["content"] for reply in completions]
    return [0.0 if flag else sum(map(ord, text)) % 7 / 7 for text, flag in zip(texts, tied)]

def fails_on_the_second_rank(completions, trainer_state, **more):
    assert os.environ["LOCAL_RANK"] == "0" or not trainer_state.global_step, "planted"
    return letters(completions, **more)

def exhausts_the_second_rank(completions, trainer_state, **more):
    from lever_grpo.training.module import StageModule

    def fail_once(module, loss):
        del StageModule.manual_backward
        module.manual_backward(loss)
        raise MemoryError

    is_training = len(completions) == 3 and trainer_state.global_step == 1
    if os.environ.get("LOCAL_RANK") == "1" and is_training:
        StageModule.manual_backward = fail_once
    return letters(completions, **more)

def ends_the_second_rank(completions, trainer_state, **more):
    if os.environ.get("LOCAL_RANK") == "1" and trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGTERM)
    return letters(completions, **more)
"""
GATHERED_LAYERS = """
from pathlib import Path

import torch
from pytorch_lightning import Callback

class GatheredLayers(Callback):
    def __init__(self, out):
        self.out, self.counts = Path(out), []

    def on_train_start(self, trainer, module):
        self.blocks = [[*block.parameters()] for block in trainer.strategy.engine.module.blocks]
        for block in trainer.strategy.engine.module.blocks:
            block.mlp.register_forward_pre_hook(self.count)

    def count(self, *_):
        if torch.is_grad_enabled():  # the local sampler does gather them all
            self.counts.append(sum(any(w.numel() for w in block) for block in self.blocks))

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            (self.out / "most").write_text(str(max(self.counts)))
"""


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    folder = save_chat(tmp_path_factory.mktemp("deep"))
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=8)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def on_two(pair, tmp_path_factory):
    runs, numbers = tmp_path_factory.mktemp("two"), itertools.count()

    def run(strategy, *overrides, name="train", status=0):
        folder = runs / str(next(numbers))
        logger = [] if name == "evaluate" else ["logger=none"]
        line = [*STRATEGIES[strategy].split(), "trainer.accelerator=cpu", *logger, *overrides]
        ended, output = pair.run(name, *line, f"hydra.run.dir={folder}")
        assert status in ended if isinstance(status, str) else ended == status, output
        return Run(folder)

    return run


@pytest.fixture(scope="module")
def alone(train):
    return cache(train)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory, text_task, stored_task, chat_model, qwen_vl, smol_vlm):
    """Three groups a step, so the ranks never have the same to do. Some are tied, or all text."""
    folder = tmp_path_factory.mktemp("uneven")
    (folder / "own.py").write_text(REWARD_FUNCTIONS)
    rows = [
        {"prompt": [{"role": "user", "content": text}], "completion": label, "tied": i % 3 == 1}
        for i, (text, label) in enumerate(planted.labelled_rows()[:13])
    ]
    (folder / "text.json").write_text(json.dumps(rows))
    for i, row in enumerate(rows):
        row |= {"image": str(vision.write_image(folder / f"{i}.png", i))} if i % 3 else {}
    (folder / "images.json").write_text(json.dumps(rows))
    language = f"""experiment=custom reward.functions=[{folder}/own.py:letters] data.max_val=1
        data.max_test=3 sampling.max_new_tokens=5 sampling.stop=[a,e,o] sft.max_steps=1
        sft.prompts_per_step=3 grpo.max_steps=2 grpo.prompts_per_step=3 grpo.group_size=3
        optimizer.micro_batch_size=4 doctor.probe_every=1 sft.lr=1e-3 grpo.lr=1e-3
        execution.isolation=none"""
    text, images = (f"{language} data.train={folder}/{name}.json" for name in ("text", "images"))
    lines = {
        # The first epoch ends with a batch of one.
        "selector": f"""{" ".join(text_task)} data.max_train=16 rce.epochs=1 grpo.epochs=1
            kl=adaptive grpo.prompts_per_step=5 grpo.online_steps=2 optimizer.micro_batch_size=7
            rce.lr=1e-3 grpo.resample_rounds=1 grpo.lr=1e-3 selector.freeze_backbone=true""",
        "stored": f"{' '.join(stored_task)} rce.epochs=1 grpo.max_steps=2 data.max_val=3",
        "lora": f"{text} model.name={chat_model} lora.r=3 kl=none",
        "full": f"{text} model.name={chat_model} lora.r=0 execution.gradient_checkpointing=true",
        "images": f"{images} model.name={qwen_vl} lora.r=2 tune_mm_vision=true",
        "images_plain": f"{images} model.name={smol_vlm} lora.r=0 execution.attention=sdpa",
    }
    return {name: tuple(line.split()) for name, line in lines.items()}


def numbers(step):
    return {key: value for key, value in step.items() if isinstance(value, int | float)}


def gradients(run, stage):
    """Adam's first moment is a running mean of them."""
    state = torch.load(run.path / "checkpoints" / f"{stage}.pt")["optimizer"]["state"]
    return torch.cat([state[i]["exp_avg"].flatten() for i in sorted(state)])


def exported(run):
    return {
        k: v
        for path in run.path.glob("export/*model.safetensors")
        for k, v in load_file(path).items()
    }


def assert_close(distributed, single):
    for actual, expected in zip(distributed.untimed_steps(), single.untimed_steps(), strict=True):
        if "engine/decode_steps" in actual:  # each rank decodes only its share
            assert actual.pop("engine/decode_steps") <= expected.pop("engine/decode_steps")
        assert numbers(actual) == pytest.approx(numbers(expected), rel=5e-3, abs=1e-4)
    for stage in ("pretrain", "grpo"):
        actual, expected = gradients(distributed, stage), gradients(single, stage)
        assert (actual - expected).norm() < 2e-3 * expected.norm()
    for entry, scores in single.summary["eval"].items():
        assert distributed.summary["eval"][entry] == pytest.approx(scores)
    assert distributed.findings().keys() == single.findings().keys()
    torch.testing.assert_close(exported(distributed), exported(single), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "recipe"),
    [
        *itertools.product(["ddp"], ["selector", "lora", "images"]),
        *itertools.product(["fsdp"], ["selector", "stored", "lora", "full", "images_plain"]),
        *[("fsdp", "images"), ("zero2", "images"), ("zero2_offload", "lora")],
        *[("zero3", "selector"), ("zero3", "images"), ("zero3_offload", "full")],
    ],
)
def test_two_ranks_give_one_ranks_gradients_scores_and_export(
    on_two, alone, recipes, strategy, recipe
):
    assert_close(on_two(strategy, *recipes[recipe]), alone(*recipes[recipe]))


def test_zero_3_never_gathers_all_layers_for_a_training_pass(on_two, recipes, deep_model, tmp_path):
    (tmp_path / "watch.py").write_text(GATHERED_LAYERS)
    watch = f"+callbacks.watch._target_={tmp_path}/watch.py:GatheredLayers"
    settings = (f"model.name={deep_model}", "grpo.max_steps=3", f"+callbacks.watch.out={tmp_path}")
    # Beside a local sampler, the doctor's probes gather the model as sampling does.
    recipe = [x for x in recipes["full"] if not x.startswith("doctor.")]
    on_two("zero3", *recipe, watch, *settings, "doctor.enabled=false")
    assert 1 <= int((tmp_path / "most").read_text()) <= 3


@pytest.mark.parametrize("strategy", SHARDED)
def test_sharded_bfloat16_resumes_exactly(on_two, recipes, strategy):
    # The shorter run validates at its own end, which may be the best step.
    settings = (*recipes["full"], "model.dtype=bfloat16", "checkpoint.metric=last")
    whole, half = (on_two(strategy, *settings, f"grpo.max_steps={steps}") for steps in (2, 1))
    resumed = on_two(strategy, f"resume={half.path}", "grpo.max_steps=2")
    assert resumed.untimed_steps() == whole.untimed_steps()
    assert resumed.last_weights().equal(whole.last_weights())
    torch.testing.assert_close(exported(resumed), exported(whole), atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_sigterm_on_one_rank_saves_a_run_that_one_process_resumes(on_two, alone, recipes, strategy):
    reward = recipes["full"][1].replace(":letters", ":ends_the_second_rank")
    run = on_two(strategy, *recipes["full"], reward, "grpo.max_steps=3", status=143)
    assert torch.load(run.path / "checkpoints" / "grpo.pt")["steps_done"] == 2
    command("train", f"resume={run.path}", "trainer=cpu")
    assert_close(run, alone(*recipes["full"], reward, "grpo.max_steps=3"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_reward_function_that_raises_on_one_rank_ends_both(on_two, recipes, strategy):
    reward = recipes["lora"][1].replace(":letters", ":fails_on_the_second_rank")
    run = on_two(strategy, *recipes["lora"], reward, status="raised AssertionError(planted)")
    assert run.summary["status"] == "failed"
    assert torch.load(run.path / "checkpoints" / "grpo.pt")["steps_done"] == 1


def test_running_out_of_memory_on_one_rank_has_both_repeat_the_step(on_two, alone, recipes):
    reward = recipes["full"][1].replace(":letters", ":exhausts_the_second_rank")
    run = on_two("ddp", *recipes["full"], reward)
    assert_close(run, alone(*recipes["full"], reward))
    first, second = torch.load(run.path / "checkpoints" / "grpo.pt")["memory"]["halvings"]
    assert first == second == {"sampling": 0, "update": 1}


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_gradient_that_is_not_finite_reaches_no_shard(on_two, stored_task, strategy, tmp_path):
    custom = (planted.infinite_slope(tmp_path), "rce.epochs=0")
    run = on_two(strategy, *stored_task, *custom, status=3)
    assert run.curve("grad_norm") == [None] * 3
    assert run.last_weights().isfinite().all()


def test_the_other_commands_take_sharded_ranks(on_two, alone, recipes):
    run = alone(*recipes["lora"])
    scores = on_two("fsdp", f"run={run.path}", name="evaluate").summary["eval"]
    assert scores["grpo"] == pytest.approx(run.summary["eval"]["grpo"])
    for strategy in ("fsdp", "zero3"):
        assert (
            "GRPO"
            in on_two(strategy, *recipes["selector"], name="doctor").summary["estimate"]["seconds"]
        )


@pytest.mark.parametrize(("writer", "reader"), [("fsdp", "zero3"), ("zero3", "fsdp")])
def test_a_checkpoint_in_shards_resumes_under_any_strategy(on_two, alone, recipes, writer, reader):
    whole = alone(*recipes["full"], "grpo.max_steps=3")
    run = on_two(
        writer, *recipes["full"], "checkpoint.shard_above_gb=0", "checkpoint.every_seconds=0"
    )
    [folder] = (run.path / "checkpoints" / "grpo.shards").iterdir()
    assert [file.suffix for file in folder.iterdir()] == [".safetensors"] * 2
    further = ("grpo.max_steps=3", "checkpoint.shard_above_gb=1")
    resumed = on_two(reader, f"resume={run.path}", *further)
    assert not (resumed.path / "checkpoints" / "grpo.shards").exists()
    command("train", f"resume={run.path}", "trainer=cpu", *further)
    for ending in (resumed, run):
        assert ending.curve("grad_norm") == pytest.approx(whole.curve("grad_norm"), rel=5e-3)
        torch.testing.assert_close(ending.last_weights(), whole.last_weights(), atol=5e-4, rtol=0)


def test_a_missing_shard_is_refused(on_two, recipes):
    run = on_two("fsdp", *recipes["full"], "checkpoint.shard_above_gb=0")
    max(run.path.glob("checkpoints/grpo.shards/*/*")).unlink()
    assert "is damaged" in refusal("train", f"resume={run.path}", "trainer=cpu", "grpo.max_steps=3")

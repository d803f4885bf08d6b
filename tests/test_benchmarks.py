"""The benchmarks' own machinery, on tiny models and without a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

from benchmarks import fast_vs_plain, gpu_check, gpu_memory, random_models
from benchmarks.timed import Timing, measure
from tests.support.language import Actor, prompts_of


def run_gpu_check(*arguments):
    """Run the GPU check with any GPU hidden, and return the finished process."""
    line = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(line, cwd=gpu_check.ROOT, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published_weights"),
    [
        ("llama3_8b", 8_030_261_248),
        ("qwen2_5_1_5b", 1_543_714_304),
        ("qwen2_5_7b", 7_615_616_512),
        ("qwen2_5_vl_3b", 3_754_622_976),
        ("qwen2_5_vl_7b", 8_292_166_656),
    ],
)
def test_a_random_model_has_as_many_weights_as_the_real_one(name, published_weights, tmp_path):
    random_models.save(name, tmp_path, weights=False)
    assert not list(tmp_path.glob("*.safetensors"))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    assert model.num_parameters() == published_weights
    assert config.get_text_config().max_position_embeddings >= 32768


def test_a_model_without_a_file_of_weights_loads_random_ones(tmp_path):
    random_models.save("qwen2_5_7b", tmp_path, weights=False, tiny=True)
    with gpu_memory.random_weights(torch.device("cpu")):
        actor = Actor(tmp_path)
    prompts = prompts_of(actor)
    scores = actor.compute_logprobs(prompts, actor.sample(prompts, 2, seeds=range(len(prompts))))
    assert scores.log_probs[scores.loss_mask].std() > 0.1


def test_an_interrupted_measurement_gives_its_steps_and_is_not_repeated(tmp_path):
    steps = [{"time/step": seconds} for seconds in (9.0, 1.0, 2.0, 6.0)]
    Timing(steps).write(tmp_path / "record.json")
    timing = measure(tmp_path / "record.json", pytest.fail)
    assert (timing.status, timing.counted(), timing.seconds()) == ("interrupted", [1, 2, 6], 2)


@pytest.mark.parametrize(
    ("seconds", "gigabytes", "flags"), [(1.05, 2.0, 0), (1.2, 2.0, 1), (1.2, 2.2, 2)]
)
def test_a_fast_path_that_needs_a_tenth_more_is_flagged(seconds, gigabytes, flags):
    fast = Timing([{"time/step": 9}, {"time/step": seconds}], gigabytes, start_gigabytes=1)
    plain = Timing([{"time/step": 9}, {"time/step": 1}], 2.0, start_gigabytes=1)
    row, is_within = fast_vs_plain.format_row("case", fast, plain)
    assert (row.count("above"), is_within) == (flags, not flags)


@pytest.mark.parametrize(
    ("ending", "status", "passes"),
    [
        ("pass", "passed", True),
        ("print('3 passed, 2 skipped')", "2 skipped and not checked, 3 passed", True),
        ("raise ValueError('the reason')", "failed", False),
        ("import time; time.sleep(60)", "stopped at its deadline", False),
    ],
)
def test_a_part_keeps_what_it_printed_however_it_ends(ending, status, passes):
    part = gpu_check.Part("Title", "Method.", [["-c", f"print('first row'); {ending}"]], 1)
    section, passed = gpu_check.run_part(part, 1.5 if "sleep" in ending else 60, dict(os.environ))
    assert section.startswith(f"## Title: {status}")
    assert "first row" in section
    assert ("the reason" in section, passed) == (status == "failed", passes)


@pytest.mark.slow
def test_the_gpu_check_refuses_a_machine_without_a_gpu(tmp_path):
    process = run_gpu_check("--report", tmp_path / "report.md")
    assert (process.returncode, "no GPU" in process.stderr) == (1, True)
    assert not (tmp_path / "report.md").exists()


@pytest.mark.slow
def test_the_gpu_check_writes_every_part_into_one_file(tmp_path):
    process = run_gpu_check("--device=cpu", "--tiny", "--report", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "## Tests: skipped" in report
    assert "## Sampling: passed" in report, report
    assert "| the same, sampler.max_staleness=3 | 0." in report
    assert "## Speed: passed" in report
    assert "s sampling" in report
    assert "## Memory: passed" in report, report
    assert process.returncode == 0

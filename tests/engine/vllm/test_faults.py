"""Servers that are wrong from the start, and ones that go wrong without a word."""

import shutil
import socket

import pytest

from tests.support import models
from tests.support.commands import refusal
from tests.support.vllm.servers import with_wider_heads

pytestmark = pytest.mark.slow


def ignoring_updates(folder, after):
    """Return a tampering that says yes to every load of weights, but keeps the last of `after`."""
    loads = []

    def tamper(route, body):
        place = body.get("kwargs", body)
        for key in {"lora_path", "weights_path"} & set(place):
            if "lever-grpo-" in place[key]:
                loads.append(key)
                if len(loads) <= after:
                    shutil.copytree(place[key], folder, dirs_exist_ok=True)
                place[key] = str(folder)

    return tamper


@pytest.mark.parametrize(
    "settings",
    ["grpo.lr=1e-2", "grpo.lr=1e-5", "lora.r=0 grpo.lr=1e-6", "sampler.max_staleness=1"],
)
def test_a_server_that_ignores_updates_is_found_at_once(stopped, task, proxy, tmp_path, settings):
    proxy.before = ignoring_updates(tmp_path / "first", after=1)
    run = stopped("stale_weights", *task, *proxy.overrides, *settings.split())
    assert len(run.steps()) == 1


@pytest.mark.parametrize(("staleness", "steps"), [(0, 8), (1, 10)])
def test_so_is_one_that_ignores_them_later(stopped, task, proxy, tmp_path, staleness, steps):
    proxy.before = ignoring_updates(tmp_path / "last", after=7)
    settings = (f"sampler.max_staleness={staleness}", "grpo.max_steps=12", "grpo.eval_every=10")
    assert len(stopped("stale_weights", *task, *proxy.overrides, *settings).steps()) == steps


@pytest.mark.parametrize(
    "settings",
    [
        "model.dtype=bfloat16 grpo.lr=1e-5",
        "sampling.top_p=0.5 sampling.presence_penalty=1 sampling.temperature=0.5",
        "sampler.max_staleness=2 grpo.lr=0.05 grpo.updates_per_rollout=2",
    ],
)
def test_rounding_top_p_and_allowed_staleness_stop_nothing(train, task, proxy, settings):
    run = train(*task, *proxy.overrides, *settings.split(), "grpo.max_steps=8", "grpo.eval_every=4")
    assert max(run.curve("logprob_gap")) > 0.005
    assert not run.findings("stop")


def test_another_base_model_is_found_before_the_first_step(stopped, train, task, proxy, tmp_path):
    def hide_the_files(route, reply):
        if route == "/v1/models":
            reply["data"][0]["root"] = "/on/another/machine"

    other = f"model.name={with_wider_heads(models.save_chat(tmp_path / 'other'), seed=1)}"
    run = stopped("server_mismatch", *task, *proxy.overrides, other)
    assert "whose weights are not" in run.findings()["server_mismatch"]
    proxy.after = hide_the_files
    run = stopped("server_mismatch", *task, *proxy.overrides, other)
    assert "log-probs differ by" in run.findings()["server_mismatch"]
    assert not (run.path / "metrics.jsonl").exists()
    finished = (f"run={train(*task, other).path}", f"hydra.run.dir={tmp_path}/scores")
    assert "does not have the run's model" in refusal("evaluate", *finished, *proxy.overrides)


@pytest.mark.parametrize(
    ("key", "change", "evidence"),
    [("prompt", str.upper, "Its tokenizer"), ("prompt_token_ids", lambda x: [0, *x], "and read")],
)
def test_so_are_another_tokenizer_and_other_prompt_tokens(
    stopped, task, proxy, key, change, evidence
):
    proxy.after = lambda _, reply: reply.get(key) and reply.update({key: change(reply[key])})
    run = stopped("server_mismatch", *task, *proxy.overrides)
    assert evidence in run.findings()["server_mismatch"]


def in_config(section, **values):
    return lambda reply: reply.get("vllm_config", {}).get(section, {}).update(values)


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda reply: "version" in reply and reply.update(version="0.11.2"), "is vLLM 0.11.2"),
        (
            lambda reply: reply.get("paths", {}).pop("/inference/v1/generate", 0),
            "without the route",
        ),
        (lambda reply: reply.get("paths", {}).pop("/v1/load_lora_adapter", 0), "without the route"),
        (in_config("model_config", max_model_len=12), "has a context of 12 tokens"),
        (in_config("model_config", logprobs_mode="raw_logprobs"), "before the temperature"),
        (in_config("lora_config", max_lora_rank=8), "no adapter of rank 16"),
        (
            lambda reply: "weight_version" in reply and reply.update(weight_version="x"),
            "another run",
        ),
    ],
)
def test_an_unfit_server_gets_the_command_for_a_right_one(task, proxy, tmp_path, tamper, cause):
    proxy.after = lambda route, reply: tamper(reply)
    message = refusal("train", *task, *proxy.overrides, "logger=none", f"hydra.run.dir={tmp_path}")
    assert cause in message
    assert "VLLM_SERVER_DEV_MODE=1" in message
    assert "--enable-lora --max-lora-rank 16" in message


def test_so_does_a_missing_one(task, tmp_path):
    settings = (*task, "sampler=vllm", "logger=none", f"hydra.run.dir={tmp_path}")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        message = refusal("train", *settings, f"sampler.base_url={url}")
    assert "can't be reached" in message
    assert "vllm serve" in message
    message = refusal("train", *settings, f"sampler.python={tmp_path}/absent")
    assert "No such file" in message
    assert "needs vLLM installed" in message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("sampling.presence_penalty=3", "presence_penalty beyond 2"),
        ("sampling.temperature=0.001", "temperature outside 0.01 to 2"),
        ("sampling.temperature=2.5", "temperature outside 0.01 to 2"),
        ("model.quantization=nf4", "nf4"),
        ("sampler.sleep=true sampler.max_staleness=1", "takes turns"),
        ("sampler.base_url=http://127.0.0.1:1 sampler.gpus=[1]", "is running already"),
        ("sampler.gpus=[99]", "must be GPUs that the trainer leaves free"),
    ],
)
def test_what_vllm_can_not_do_is_refused(task, tmp_path, settings, cause):
    line = (*task, "sampler=vllm", *settings.split(), "logger=none", f"hydra.run.dir={tmp_path}")
    assert cause in refusal("train", *line)

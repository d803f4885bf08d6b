"""Servers that die, hang or forget in the middle of a run, and runs that die beside theirs."""

import shutil
import time

import httpx
import psutil
import pytest

from tests.support.commands import Run, command, refusal, start
from tests.support.episodes import GAME
from tests.support.ranks import STRATEGIES
from tests.support.vllm.servers import own_server, servers_of

pytestmark = pytest.mark.slow

SABOTAGE = """
import psutil
from tests.support.vllm.servers import servers_of

STEPS = {1, 3}

def f(completion_ids, trainer_state, **_):
    if len(completion_ids) == 4 and trainer_state.global_step in STEPS:
        STEPS.remove(trainer_state.global_step)
        for process in servers_of(psutil.Process())[1:]:
            process.kill() if trainer_state.global_step == 1 else process.suspend()
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
"""
KILLER = """
import time, psutil
from pathlib import Path
from lever_grpo.runtime import ranks
from tests.support.episodes import Echo

class Killer(Echo):
    def on_reply(self, messages):
        mark = Path(__file__).with_name("killed")
        if ranks.rank() == 1 and not mark.exists():
            mark.touch()
            time.sleep(3)  # until rank 0 has played its share
            for process in psutil.process_iter(["cmdline"]):
                line = " ".join(process.info["cmdline"] or ())
                if "guard.py" in line and str(mark.parent) in line:
                    [child.kill() for child in process.children(recursive=True)]
        return super().on_reply(messages)
"""


def test_our_own_server_is_restarted_when_it_dies_or_hangs(train, task, tmp_path, capsys):
    (tmp_path / "own.py").write_text(SABOTAGE)
    settings = ("lora.r=0", "grpo.lr=1e-3", "grpo.max_steps=5", "sampler.timeout=10")
    run = train(*task, *own_server(tmp_path), *settings, f"reward.functions=[{tmp_path}/own.py:f]")
    assert capsys.readouterr().err.count("Starting it again") == 2
    assert run.curve("stage_step") == [1, 2, 3, 4, 5]
    assert max(run.curve("logprob_gap")) < 1e-4  # so each new server got the present weights
    assert servers_of(psutil.Process()) == []


def test_the_server_does_not_outlive_a_killed_run(train, task, proxy, tmp_path):
    weights = f"sampler.weights_dir={tmp_path}/weights"
    settings = (*task, *own_server(tmp_path), weights, "grpo.max_steps=9999", "logger=none")
    with start("train", *settings, f"hydra.run.dir={tmp_path}/run") as run:
        while "GRPO step 1" not in run.stdout.readline():
            assert run.poll() is None
        servers = servers_of(psutil.Process(run.pid))
        listening = [x for p in servers for x in p.net_connections() if x.status == "LISTEN"]
        run.kill()
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    _, alive = psutil.wait_procs(servers, timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert [*tmp_path.glob("weights/*/*/adapter_config.json")]
    train(*task, *proxy.overrides, weights, "grpo.max_steps=1")
    assert [*tmp_path.glob("weights/*")] == []


def test_our_own_server_is_restarted_for_a_rank_that_still_waits(served_model, pair, tmp_path):
    (tmp_path / "own.py").write_text(KILLER)
    settings = (*GAME, f"environment.factory={tmp_path}/own.py:Killer", "logger=none")
    settings += ("grpo.prompts_per_step=2", "grpo.max_steps=1", "doctor.enabled=false")
    server = (*own_server(tmp_path), f"model.name={shutil.copytree(served_model, tmp_path / 'm')}")
    ranks = (*STRATEGIES["ddp"].split(), "trainer.accelerator=cpu", *server)
    status, output = pair.run("train", *settings, *ranks, f"hydra.run.dir={tmp_path}/run")
    assert status == 0, output
    assert output.count("no longer has the weights. Starting it again") == 1
    assert Run(tmp_path / "run").curve("logprob_gap")[0] < 1e-4


def training_requests(proxy):
    return sum(body.get("sampling_params", {}).get("n") == 4 for _, body in proxy.requests)


@pytest.mark.parametrize("weights", ["lora.r=4", "lora.r=0"])
def test_a_server_that_comes_back_empty_gets_the_weights_again(
    train, task, served_model, proxy, weights
):
    def restart_in_the_third_step(route, body):
        if training_requests(proxy) == 9 and not down_until:
            down_until.append(time.monotonic() + 1)
            post, get = proxy.client.post, proxy.client.get
            for adapter in get("/v1/models").json()["data"][1:]:
                post("/v1/unload_lora_adapter", json={"lora_name": adapter["id"]})
            original = {"weights_path": str(served_model)}
            post("/collective_rpc", json={"method": "reload_weights", "kwargs": original})
            post("/update_weight_version", json={"new_version": "default"})
        elif route == "/health" and time.monotonic() < down_until[0]:
            return 503, "starting"
        return None

    down_until, proxy.before = [], restart_in_the_third_step
    settings = (*task, *proxy.overrides, weights, "sampling.batch_size=4")
    run = train(*settings, "grpo.max_steps=4", "grpo.lr=1e-3")
    assert training_requests(proxy) == 4 * 4 + 1
    assert max(run.curve("logprob_gap")) < 1e-4


@pytest.mark.parametrize("staleness", [0, 1])
def test_after_the_wait_the_run_saves_and_stops(task, proxy, tmp_path, staleness):
    proxy.before = lambda route, body: (503, "gone") if training_requests(proxy) > 12 else None
    sampler = (*proxy.overrides, "sampler.outage_timeout=1", f"sampler.max_staleness={staleness}")
    settings = (*task, *sampler, "grpo.max_steps=6", "logger=none", f"hydra.run.dir={tmp_path}")
    assert "has not come back" in refusal("train", *settings)
    assert Run(tmp_path).curve("stage_step") == [1, 2, 3]
    proxy.before = lambda route, body: None
    proxy.requests.clear()
    command("train", f"resume={tmp_path}")
    assert Run(tmp_path).curve("stage_step") == [1, 2, 3, 4, 5, 6]
    assert training_requests(proxy) == 12
    assert len(httpx.get(f"{proxy.url}/v1/models", trust_env=False).json()["data"]) == 1


def test_a_server_that_shares_the_device_wakes_once_for_all_turns_of_a_step(
    train, served_model, proxy, monkeypatch
):
    def play_sleep(route, body):
        if route == "/is_sleeping":
            return 200, {"is_sleeping": states[-1] == "asleep"}
        if route.startswith(("/sleep", "/wake_up")):
            states.append("awake" if route == "/wake_up" else "asleep")
            return 200, {}
        assert states[-1] == "awake" or not body or route == "/detokenize", route
        return None

    def allow_sleep(route, reply):
        reply.get("vllm_config", {}).get("model_config", {}).update(enable_sleep_mode=True)

    freed = []
    states, proxy.before, proxy.after = ["awake"], play_sleep, allow_sleep
    settings = ("sampler.sleep=true", "grpo.max_steps=3", "grpo.prompts_per_step=1")
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: freed.append(states[-1]))
    run = train(*GAME, f"model.name={served_model}", *proxy.overrides, *settings)
    assert not run.findings("stop")
    assert states == ["awake", "asleep"] * (len(states) // 2) + ["awake"]
    # Three steps, four evaluations, and the doctor's: three before training and three later.
    assert states.count("asleep") == 1 + 13
    assert freed.count("asleep") >= 13  # the trainer makes room before each

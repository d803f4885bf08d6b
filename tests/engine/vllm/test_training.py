"""Training, evaluating and predicting with a vLLM server as the sampler."""

import json
import threading
from statistics import fmean

import httpx
import pytest

import lever_grpo
from lever_grpo.core.seeds import derive_seed
from lever_grpo.engine.vllm import completions
from lever_grpo.engine.vllm.sampler import VllmSampler
from tests.support.commands import Run, command, finish, read_lines, start
from tests.support.episodes import GAME
from tests.support.ranks import STRATEGIES

pytestmark = pytest.mark.slow

WEIGHTS = {
    "lora": ("lora.targets=all-linear", "grpo.lr=0.01"),
    "full": ("lora.r=0", "grpo.lr=3e-3"),
}
SHORT_ANSWERS = ("sampling.max_new_tokens=2", "grpo.group_size=16")  # which learn in a few steps


def served(url):
    """Return the server's adapters, and the label of its own weights."""
    with httpx.Client(base_url=url, trust_env=False) as client:
        adapters = client.get("/v1/models").json()["data"][1:]
        return adapters, client.get("/weight_info").json()["weight_version"]


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_it_learns_and_leaves_nothing_behind(train, task, proxy, tmp_path, weights, staleness):
    sampler = (f"sampler.max_staleness={staleness}", f"sampler.weights_dir={tmp_path}")
    settings = (*WEIGHTS[weights], *SHORT_ANSWERS, "grpo.max_steps=25")
    run = train(*task, *proxy.overrides, *sampler, *settings)
    rewards, gaps = run.curve("reward/mean"), run.curve("logprob_gap")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.15
    assert not run.findings("stop")
    assert run.curve("staleness") == [0] + [staleness] * 24
    if staleness:
        assert max(gaps) > 0.01
        assert 0.5 < min(run.curve("importance/ess")) < 0.999
    else:
        assert max(gaps) < 1e-4
        assert run.curve("importance/ess") == pytest.approx([1] * 25, abs=1e-5)
        assert run.curve("importance/truncated") == [0] * 25
    assert served(proxy.url) == ([], "default")
    assert [*tmp_path.iterdir()] == []


def test_a_higher_staleness_samples_further_ahead_with_each_steps_weights(train, task, proxy):
    settings = ("sampler.max_staleness=3", "grpo.max_steps=6", "doctor.enabled=false")
    run = train(*task, *proxy.overrides, *settings)
    assert run.curve("staleness") == [0, 1, 2, 3, 3, 3]
    sent = [body["lora_name"] for route, body in proxy.requests if route == "/v1/load_lora_adapter"]
    # The last two are for validation, and for the test of the weights that it chose.
    assert [int(name.split("-")[-1]) for name in sent] == [*range(8)]


def test_a_long_answer_goes_on_under_the_new_weights(train, task, proxy, monkeypatch):
    def slow_down(route, body):
        """Keep a later step's first chunk in the server until the weights are about to change."""
        if body.get("sampling_params", {}).get("seed") == derive_seed(0, "sample", (1, 0), 0):
            assert updating.wait(timeout=60)

    def update_weights(sampler, weights, version):
        if version == 1:
            threading.Timer(0.5, updating.set).start()
        update(sampler, weights, version)

    updating, update = threading.Event(), VllmSampler.update_weights
    monkeypatch.setattr(completions, "_CHUNK_TOKENS", 3)
    monkeypatch.setattr(VllmSampler, "update_weights", update_weights)
    proxy.before = slow_down
    settings = ("sampling.min_new_tokens=8", "grpo.prompts_per_step=1", "doctor.enabled=false")
    settings += ("sampler.max_staleness=1", "grpo.max_steps=2", "seed=0")
    run = train(*task, *proxy.overrides, *settings)
    assert run.curve("length/mean") == [8, 8]
    assert run.curve("staleness/max") == [0, 1]
    assert run.curve("staleness") == [0, 3 / 8]


def test_the_next_step_is_sampled_during_the_update_and_rewards_stay_on_the_main_thread(
    train, task, proxy, tmp_path, monkeypatch
):
    from lever_grpo.strategies.base import TrainStrategy

    def step_once_the_next_is_asked_for(strategy):
        asked.append(arrived.acquire(timeout=30) if len(asked) < 2 else None)
        return step(strategy)

    def note(route, body):
        seeds.append(body.get("sampling_params", {}).get("seed"))
        if seeds[-1] and len([*filter(None, seeds)]) > 1:
            arrived.release()

    (tmp_path / "own.py").write_text(
        "import threading\ndef f(completion_ids, **_):\n"
        "    assert threading.current_thread() is threading.main_thread()\n"
        "    return [float(ids[0] % 2) for ids in completion_ids]\n"
    )
    arrived, asked, seeds, step = threading.Semaphore(0), [], [], TrainStrategy.step
    monkeypatch.setattr(TrainStrategy, "step", step_once_the_next_is_asked_for)
    proxy.before = note
    settings = ("grpo.prompts_per_step=1", "doctor.enabled=false", "sampler.max_staleness=1")
    train(*task, *proxy.overrides, *settings, f"reward.functions=[{tmp_path}/own.py:f]")
    assert asked == [True, True, None]
    assert len([*filter(None, seeds)]) == 3  # nothing is sampled past the last step


def test_a_resume_loses_no_step_and_repeats_none(train, task, proxy):
    def seeds():
        bodies = [body.get("sampling_params", {}) for _, body in proxy.requests]
        proxy.requests.clear()
        return sorted(body["seed"] for body in bodies if "seed" in body)

    settings = (*task, *proxy.overrides, "sampler.max_staleness=1", "doctor.enabled=false")
    train(*settings, "grpo.max_steps=5", "grpo.resample_rounds=1")
    whole, run = seeds(), train(*settings, "grpo.max_steps=2", "grpo.resample_rounds=1")
    command("train", f"resume={run.path}", "grpo.max_steps=5")
    assert seeds() == whole
    assert run.curve("stage_step") == [1, 2, 3, 4, 5]
    assert run.curve("staleness") == [0, 1, 0, 1, 1]
    command("train", f"resume={run.path}", "grpo.max_steps=6", "sampler=local")
    assert run.steps()[-1]["staleness"] == 0


def test_two_runs_share_a_server_each_with_its_own_adapter(task, server_url, tmp_path):
    sampler = ("sampler=vllm", f"sampler.base_url={server_url}", "logger=none", "grpo.max_steps=30")
    rewards = next(text for text in reversed(task) if text.startswith("reward.functions"))
    runs = [Run(tmp_path / name) for name in ("even", "odd")]
    processes = [
        start(
            "train",
            *(*task, *sampler, *WEIGHTS["lora"], *SHORT_ANSWERS, f"hydra.run.dir={run.path}"),
            rewards.replace(":even", f":{run.path.name}"),
        )
        for run in runs
    ]
    for run, process in zip(runs, processes, strict=True):
        finish(process)
        assert max(run.curve("logprob_gap")) < 1e-4
        assert fmean(run.curve("reward/mean")[-15:]) > 0.57  # one policy's two would add up to 1


@pytest.mark.parametrize("weights", WEIGHTS)
def test_evaluate_and_predict_give_what_the_local_sampler_does(
    train, task, proxy, chat_files, tmp_path, weights
):
    run = train(*task, *proxy.overrides, *WEIGHTS[weights], "checkpoint.metric=last")
    rows, outputs = read_lines(chat_files / "rest.jsonl")[:6], {}
    (tmp_path / "in.json").write_text(json.dumps(rows))
    for name, sampler in {"local": [], "vllm": proxy.overrides}.items():
        proxy.requests.clear()
        files = (f"input={tmp_path}/in.json", f"output={tmp_path}/{name}.jsonl")
        command("predict", f"run={run.path}", *files, *sampler)
        command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}/{name}", *sampler)
        assert Run(tmp_path / name).summary["eval"]["grpo"] == run.summary["eval"]["grpo"]
        assert bool(proxy.requests) == bool(sampler)
        outputs[name] = [row["completion"] for row in read_lines(tmp_path / f"{name}.jsonl")]
    assert outputs["vllm"] == outputs["local"] == lever_grpo.load(run.path).generate(rows)


@pytest.mark.parametrize(
    ("strategy", "weights"),
    [("ddp", "lora"), ("fsdp", "lora"), ("fsdp", "full"), ("zero3", "full")],
)
def test_two_ranks_take_one_processs_steps(train, task, proxy, pair, tmp_path, strategy, weights):
    settings = (*task, *proxy.overrides, *WEIGHTS[weights], "sampler.max_staleness=1")
    settings += ("sft.max_steps=1", "grpo.lr=1e-4", "sft.lr=1e-4", "doctor.probe_every=1")
    ranks = (*STRATEGIES[strategy].split(), "trainer.accelerator=cpu", "logger=none")
    status, output = pair.run("train", *settings, *ranks, f"hydra.run.dir={tmp_path}")
    assert status == 0, output
    single = train(*settings)
    for key in ("reward/mean", "grad_norm", "logprob_gap"):
        assert Run(tmp_path).curve(key) == pytest.approx(single.curve(key), rel=0.01, abs=1e-5)
    assert Run(tmp_path).findings().keys() == single.findings().keys()


def test_each_rank_plays_its_share_of_the_episodes(served_model, proxy, pair, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\nfrom tests.support.episodes import Echo\nclass Noting(Echo):\n"
        "    def get_reward(self):\n"
        f"        open(f'{tmp_path}/{{os.getpid()}}.pid', 'a').write('.')\n"
        "        return super().get_reward()\n"
    )
    settings = (*GAME, f"environment.factory={tmp_path}/own.py:Noting", "grpo.prompts_per_step=2")
    settings += (f"model.name={served_model}", *proxy.overrides, "grpo.max_steps=1", "logger=none")
    ranks = (*STRATEGIES["ddp"].split(), "trainer.accelerator=cpu", "doctor.enabled=false")
    status, output = pair.run("train", *settings, *ranks, f"hydra.run.dir={tmp_path}/run")
    assert status == 0, output
    first, second = (len(file.read_text()) for file in tmp_path.glob("*.pid"))
    assert first == second >= 4
    assert Run(tmp_path / "run").curve("logprob_gap")[0] < 1e-4


def test_episodes_of_several_turns(train, served_model, proxy):
    settings = ("grpo.max_steps=2", "sampler.max_staleness=1", "data.max_val=1", "data.max_test=1")
    run = train(*GAME, f"model.name={served_model}", *proxy.overrides, *settings)
    assert min(run.curve("episode/turns")) > 1.5
    assert run.curve("logprob_gap")[0] < 1e-4
    assert not run.findings("stop")

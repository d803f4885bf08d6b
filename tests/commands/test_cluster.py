"""Jobs that a scheduler starts, stops and starts again."""

import os
from unittest import mock

import pytest
import torch
from hydra import compose, initialize_config_dir
from lightning_fabric.plugins.environments import LightningEnvironment, SLURMEnvironment

from lever_grpo.commands.job import Job
from lever_grpo.config.files import CONF, register
from lever_grpo.runs.folder import RunSource
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime.cluster import assign_gpus, is_first_rank, remember_visible_gpus
from lever_grpo.strategies.launch import cluster_environment
from tests.support.commands import Run, command, composed, finish, refusal, start

pytestmark = pytest.mark.slow

# At step 3, once, each task gets what SLURM sends to a job that it pre-empts.
PREEMPTED = """
import itertools, os, pathlib, signal
calls = itertools.count()

def f(rewards):
    assert "SUBMITIT_EXECUTOR" not in os.environ or os.environ["CUDA_VISIBLE_DEVICES"] == "6,7"
    mark = pathlib.Path(__file__ + os.environ.get("SUBMITIT_LOCAL_GLOBALID", ""))
    if next(calls) == 40 and not mark.exists():
        mark.touch()
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR2)
    return rewards - rewards.mean()
"""


def test_submitit_starts_the_ranks_and_a_preempted_job_goes_on(train, stored_task, tmp_path):
    (tmp_path / "advantage.py").write_text(PREEMPTED)
    settings = (*stored_task, "advantage=centered", f"advantage.name={tmp_path}/advantage.py:f")
    settings += ("rce.epochs=1", "grpo.epochs=1", "logger=none", "overwrite=true")
    job = ("hydra/launcher=local", "trainer=ddp", "trainer.accelerator=cpu")
    job += (f"hydra.sweep.dir={tmp_path}/sweep",)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "6,7"}
    finish(start("train", "--multirun", *settings, *job, env=env))
    run, whole = Run(tmp_path / "sweep" / "0"), train(*settings)
    [log] = [path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*_0_log.out")]
    assert log.count("Requeued job") == 1
    assert run.summary["status"] == "finished"
    assert run.curve("grad_norm") == pytest.approx(whole.curve("grad_norm"), rel=1e-4)
    assert f"resume: {run.path}" in (run.path / "config.yaml").read_text()
    assert (tmp_path / "sweep" / "comparison.md").exists()


def test_the_slurm_launcher_asks_for_a_task_and_a_gpu_for_each_rank():
    line = ["hydra/launcher=slurm", "trainer=fsdp", "trainer.devices=8", "trainer.num_nodes=3"]
    register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        launcher = compose("config", line, return_hydra_config=True).hydra.launcher
    assert (launcher.nodes, launcher.tasks_per_node, launcher.gpus_per_node) == (3, 8, 8)
    assert launcher.mem_per_gpu == "64G"


@pytest.mark.parametrize(
    ("server", "gpus", "cpus"),
    [
        ("sampler.gpus=[4,5]", 6, 6),
        ("sampler.gpus=null", 4, 8),
        ("sampler.base_url=http://a", 4, 4),
    ],
)
def test_it_asks_for_what_a_server_that_the_run_starts_needs(server, gpus, cpus):
    line = ["hydra/launcher=slurm", "trainer=fsdp", "trainer.devices=4", "sampler=vllm", server]
    register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        launcher = compose("config", line, return_hydra_config=True).hydra.launcher
    assert (launcher.tasks_per_node, launcher.gpus_per_node, launcher.cpus_per_task) == (
        4,
        gpus,
        cpus,
    )


@pytest.fixture
def gpus_of_job(monkeypatch, tmp_path):
    """A function that returns the GPUs that a new process of a sweep gets, on a machine of four."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    def gpus_of_job(launcher, number, visible=None, ranks=1, earlier_jobs=()):
        with mock.patch.dict(os.environ):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if visible is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = visible
            remember_visible_gpus()
            if launcher in ("local", "slurm"):
                os.environ.update(SUBMITIT_EXECUTOR=launcher, SUBMITIT_LOCAL_NTASKS=str(ranks))
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(ranks)))
            for job_number in (*earlier_jobs, number):
                assign_gpus(job_number, tmp_path, is_joblib=launcher == "joblib")
            return os.environ.get("CUDA_VISIBLE_DEVICES")

    return gpus_of_job


@pytest.mark.parametrize(
    ("launcher", "visible", "ranks", "expected"),
    [
        ("local", None, 1, ["0", "1", "2", "3", "0"]),
        ("local", None, 2, ["0,1", "2,3", "0,1"]),
        ("local", "5,7", 1, ["5", "7", "5"]),
        ("local", "5", 2, ["5", "5"]),  # too few, which `launch` refuses
        ("local", "", 1, ["", ""]),
        ("joblib", None, 1, ["0", "1", "2", "3", "0"]),
        ("joblib", "5,7", 1, ["5", "7", "5"]),
        ("slurm", "5,7", 2, ["0,1", "0,1"]),
        ("basic", None, 1, [None, None]),
    ],
)
def test_parallel_jobs_take_the_visible_gpus_in_turn(
    gpus_of_job, launcher, visible, ranks, expected
):
    assert [gpus_of_job(launcher, i, visible, ranks) for i in range(len(expected))] == expected


def test_a_joblib_worker_takes_a_free_gpu_whatever_its_job_and_keeps_it(gpus_of_job):
    assert gpus_of_job("joblib", 3, earlier_jobs=[0]) == "0"
    assert gpus_of_job("joblib", 4) == "1"


RECORDS_GPUS = """
import os, pathlib, time

def f(rewards):
    folder = pathlib.Path(__file__).parent
    (folder / f"gpu_{os.environ['CUDA_VISIBLE_DEVICES']}_{os.getpid()}").touch()
    deadline = time.monotonic() + 180
    while len(list(folder.glob("gpu_*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)  # so that one worker can't run both jobs
    return rewards - rewards.mean()
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "local"])
def test_the_jobs_of_a_parallel_sweep_see_different_gpus(stored_task, launcher, tmp_path):
    (tmp_path / "advantage.py").write_text(RECORDS_GPUS)
    settings = (*stored_task, "advantage=centered", f"advantage.name={tmp_path}/advantage.py:f")
    settings += ("rce.epochs=0", "grpo.epochs=1", "logger=none", "trainer.accelerator=cpu")
    sweep = ("seed=0,1", *f"hydra/launcher={launcher}".split(), f"hydra.sweep.dir={tmp_path}/sweep")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "6,7"}
    finish(start("train", "--multirun", *settings, *sweep, env=env))
    assert sorted(path.name.split("_")[1] for path in tmp_path.glob("gpu_*")) == ["6", "7"]


@pytest.mark.parametrize(
    ("overrides", "arguments", "stages"),
    [
        ("experiment=custom sft.max_steps=0 sft.prompts_per_step=2", {}, ["grpo"]),
        ("experiment=custom sft.max_steps=1 sft.prompts_per_step=2", {}, ["sft", "grpo"]),
        ("experiment=custom grpo.prompts_per_step=8", {}, []),
        ("experiment=custom grpo.max_steps=0", {}, []),
        ("experiment=custom", {"run": "folder"}, []),
        ("rce.prompts_per_step=2", {}, []),
    ],
)
def test_more_ranks_than_prompts_get_a_warning(overrides, arguments, stages, tmp_path, capsys):
    config = composed(*overrides.split(), "trainer=ddp", "trainer.devices=4", "trainer.num_nodes=2")
    values = config_to_dict(config)
    values["trainer"] = config.trainer.model_dump(exclude_unset=True)
    Job(values, [], arguments, tmp_path, RunSource(None, None, None)).config()
    output = " ".join("".join(capsys.readouterr()).split())
    assert output.count("of the 8 ranks idle") == len(stages)
    assert all(f"Set {stage}.prompts_per_step=8 " in output for stage in stages)


def test_a_requeued_batch_script_resumes_its_own_run_and_no_other(
    train, stored_task, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    steps = train(*stored_task, folder=tmp_path).steps()
    line = ("train", *stored_task, "logger=none", f"hydra.run.dir={tmp_path}")
    assert "holds an earlier run's results" in refusal(*line)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(*line, "overwrite=true")
    assert Run(tmp_path).steps() == steps  # with their times
    assert "with rce.lr=0.5" in refusal(*line, "rce.lr=0.5")  # the script was edited meanwhile
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert "holds an earlier run's results" in refusal(*line)


@pytest.mark.parametrize(("tasks", "kind"), [("1", LightningEnvironment), ("2", SLURMEnvironment)])
def test_a_job_of_one_task_starts_its_own_ranks(monkeypatch, tasks, kind):
    for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.setenv(name, tasks)
    assert type(cluster_environment(composed("trainer=ddp").trainer)) is kind


def test_a_task_of_srun_is_a_rank_only_in_a_run_of_several(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert (is_first_rank(ranks=1), is_first_rank(ranks=2)) == (True, False)


def test_a_mistake_on_another_node_is_shown_there(monkeypatch):
    monkeypatch.setenv("NODE_RANK", "1")
    assert "grpo.lr" in refusal("train", "trainer=ddp", "trainer.num_nodes=2", "grpo.lr=-1")

import pytest
import yaml

from lever_grpo.selector.readers.local import LocalReader
from lever_grpo.training.supervised import SupervisedModule
from tests.support import planted
from tests.support.commands import Run, command, composed, finish, refusal, start
from tests.support.sweeps import sweep, table
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.slow

QUICK = ("rce.epochs=1", "grpo.epochs=2", "grpo.lr=1e-3")
ARMS = ["zscore", "rank", "centered", "rloo"]


@pytest.fixture(scope="module")
def advantage(tmp_path_factory, stored_task):
    folder = tmp_path_factory.mktemp("sweep") / "advantage"
    sweep(folder, "sweep=advantage", *stored_task, *QUICK)
    return folder


def test_a_sweep_runs_every_arm_on_three_seeds_and_ends_in_a_comparison(advantage):
    rows = table(advantage)
    assert [*rows] == [f"advantage={name}" for name in ARMS]
    for name in ARMS:
        runs = [Run(advantage / f"advantage={name},seed={seed}") for seed in range(3)]
        mean = 100 * sum(run.summary["eval"]["grpo"]["accuracy"] for run in runs) / 3
        assert float(rows[f"advantage={name}"]["mean"]) == pytest.approx(mean)
    assert float(rows["advantage=zscore"]["advantage_std"]) == pytest.approx(1, abs=0.05)
    assert float(rows["advantage=centered"]["advantage_std"]) < 0.8
    assert "advantage=rloo" in (advantage / "comparison.html").read_text()


def test_a_shared_rce_stage_gives_what_the_run_alone_gives(advantage, train, stored_task):
    alone = train(*stored_task, *QUICK, "advantage=rloo", "seed=1")
    shared = Run(advantage / "advantage=rloo,seed=1")
    assert shared.last_weights().equal(alone.last_weights())
    assert (shared.untimed_steps(), shared.summary) == (alone.untimed_steps(), alone.summary)
    donor = Run(advantage / "advantage=zscore,seed=1")
    assert shared.steps("pretrain") == donor.steps("pretrain")  # its times too


def test_running_it_again_does_only_what_is_left(stored_task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = (
        "train",
        "--multirun",
        "sweep=curriculum",
        *stored_task,
        *QUICK,
        "logger=none",
        "seed=0",
    )
    command(*line)
    [folder] = (tmp_path / "multirun").iterdir()
    before, first = table(folder), Run(folder / "curriculum=none,seed=0").files()
    for name in ("summary.json", "checkpoints/grpo.pt"):  # as if it had been killed
        (folder / "curriculum=easy_to_hard,seed=0" / name).unlink()
    monkeypatch.setattr(SupervisedModule, "training_step", None)
    command(*line)
    assert Run(folder / "curriculum=none,seed=0").files() == first
    for arm, row in table(folder).items():
        assert row | {"seconds": ""} == before[arm] | {"seconds": ""}


def test_failed_and_stopped_jobs_are_shown_and_the_rest_go_on(tmp_path, capsys):
    stalled = (*planted.write_stalled_file(tmp_path, 1, 100), "rce.epochs=0", "grpo.max_steps=1")
    arms = ("reward=hard_only,hard_plus_gtprob", "checkpoint.metric=bleu,reward")
    with pytest.raises(SystemExit):
        sweep(tmp_path / "s", *stalled, *arms)
    shown = capsys.readouterr().out
    assert "was stopped for dead_groups" in shown
    assert "Left out: 2, failed: checkpoint.metric=bleu is not one of" in shown
    assert next(iter(table(tmp_path / "s"))).startswith("reward=hard_plus_gtprob")


def test_a_real_difference_is_named_and_a_tiny_one_is_not(tmp_path, capsys):
    files = (*planted.write_lever_plus(tmp_path, queries=1200), "selector.width=32", "rce.epochs=0")
    rows = sweep(
        tmp_path / "s",
        *files,
        "grpo.epochs=1",
        "grpo.lr=1e-6,1.01e-6,3e-3",
        "seed=0,1,2",
        "sweep.margin=2",
    )
    assert rows["grpo.lr=0.003"]["reading"] == "better"
    assert rows["grpo.lr=1.01e-06"]["reading"] == "the same"
    assert float(rows["grpo.lr=1.01e-06"]["same_outputs"]) == 1
    assert "grpo.lr=0.003 is better than grpo.lr=1e-06" in capsys.readouterr().out


def test_compare_takes_any_folders_but_not_other_data(advantage, finished, tmp_path):
    two = [advantage / f"advantage={name},seed=0" for name in ("rloo", "rank")]
    command("compare", *two, "--out", tmp_path, "--split", "test", "--baseline", "advantage=rank")
    rank, rloo = table(tmp_path).values()
    expected = [100 * Run(path).summary["eval"]["grpo"]["accuracy"] for path in two]
    assert (rank["reading"], rank["split"]) == ("baseline", "test")
    assert float(rloo["difference"]) == pytest.approx(expected[0] - expected[1])
    assert "differ in their data" in refusal("compare", two[0], finished.path)
    assert "neither a run's folder" in refusal("compare", tmp_path / "none")
    assert "The first run has: reward" in refusal("compare", *two, "--metric", "bleu")


@pytest.mark.parametrize(
    ("name", "experiment", "count"),
    [("kl", "selector", 6), ("fixes", "selector", 15), ("math", "math", 4)],
)
def test_every_arm_is_a_valid_config_of_its_own(name, experiment, count):
    arms = composed(f"sweep={name}").sweep.arms
    configs = [
        composed(
            f"experiment={experiment}",
            *{text.partition("=")[0]: text for text in line.split()}.values(),
        )
        for line in arms.values()
    ]
    assert len({config.model_dump_json() for config in configs}) == len(arms) == count


def test_a_sweep_of_arms_composes_with_a_chat_recipe(chat_task, tmp_path):
    arms = ("sweep=kl", "sweep.arm=beta_0.05,adaptive", "clip=none", "seed=0", "sft.max_steps=1")
    rows = sweep(
        tmp_path, *arms, *chat_task, "experiment=math", "data.kind=custom", "data.train=null"
    )
    assert [*rows] == ["beta_0.05", "adaptive"]
    assert Run(tmp_path / "beta_0.05,seed=0").curve("beta") == [0.05] * 3
    assert len(set(Run(tmp_path / "adaptive,seed=0").curve("beta"))) == 3


def test_parallel_jobs_share_a_cache_and_each_is_a_named_wandb_run(text_task, tmp_path):
    line = ("sweep=lr", "grpo.lr=1e-3,2e-3", "seed=0", "rce.epochs=1", "grpo.epochs=1", *text_task)
    parallel = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"cache_dir={tmp_path}/cache")
    finish(start("train", "--multirun", *line, *parallel, f"hydra.sweep.dir={tmp_path}/rates"))
    runs = {run["name"]: run for run in map(read_run, tmp_path.glob("rates/**/offline-*/*.wandb"))}
    assert set(runs) == {"grpo.lr=0.001,seed=0", "grpo.lr=0.002,seed=0", "comparison"}
    assert {run["group"] for run in runs.values()} == {"rates"}
    job, scores = runs["grpo.lr=0.002,seed=0"], Run(tmp_path / "rates/grpo.lr=0.002,seed=0").summary
    assert (job["config"]["grpo.lr"], job["config"]["sweep.name"]) == (0.002, "lr")
    assert job["config"]["arm"] == "grpo.lr=0.002"
    assert job["summary"]["val.grpo.accuracy"] == scores["val"]["grpo"]["accuracy"]
    [logged] = runs["comparison"]["history"]
    assert logged["comparison.nrows"] == 2
    assert logged["validation accuracy by seconds_table.nrows"] == 4


def test_optuna_searches_on_the_validation_metric(stored_task, tmp_path):
    sweep(tmp_path, "sweep=search", "hydra.sweeper.n_trials=3", *stored_task, *QUICK[:2])
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    scores = [Run(path.parent).summary["val"]["grpo"] for path in tmp_path.glob("*/summary.json")]
    assert (len(scores), set(best["best_params"])) == (3, {"grpo.lr", "kl.beta"})
    assert best["best_value"] == max(score["reward"] for score in scores)


def test_a_job_of_a_sweep_of_arms_can_be_used_by_its_folders_name(stored_task, tmp_path):
    sweep(
        tmp_path,
        "sweep=kl",
        "sweep.arm=beta_0,adaptive",
        "clip=ppo",
        "seed=0",
        *stored_task,
        *QUICK,
    )
    job = Run(tmp_path / "beta_0,seed=0")
    command("evaluate", f"run={job.path}", f"hydra.run.dir={tmp_path}/scores")
    assert Run(tmp_path / "scores").summary["eval"]["grpo"] == job.summary["eval"]["grpo"]
    command("train", f"resume={job.path}", "grpo.epochs=3")
    assert job.curve("epoch")[-1] == 2
    assert "what some arms" in refusal("train", "--multirun", "sweep=kl", "kl.beta=0.3")


def test_results_from_before_a_file_changed_are_not_passed_off_as_new(tmp_path):
    line = (*planted.write_lever_plus(tmp_path), *QUICK, "seed=0,1")
    sweep(tmp_path / "s", *line)
    written = (tmp_path / "s" / "comparison.html").stat().st_mtime_ns
    planted.write_lever_plus(tmp_path, size=5)
    with pytest.raises(SystemExit, match=r"before .*rollouts.json changed"):
        sweep(tmp_path / "s", *line)
    assert (tmp_path / "s" / "comparison.html").stat().st_mtime_ns == written


def test_a_tuned_sweep_takes_a_further_arm_and_keeps_one_comparison(stored_task, tmp_path, capsys):
    line = ("advantage=zscore,rank", "sweep.tune=[grpo.lr]", *stored_task, *QUICK[:2])
    line += ("logger=wandb", f"hydra.sweep.dir={tmp_path}")
    command("train", "--multirun", *line, "grpo.lr=1e-7,1e-6")
    first = Run(tmp_path / "2").steps()
    command("train", "--multirun", *line, "grpo.lr=1e-7,1e-6,3e-3")
    assert Run(tmp_path / "2").steps() == first  # with their times
    assert [row["tuned"] for row in table(tmp_path).values()] == ["grpo.lr=0.003"] * 2
    assert len({read_run(path)["id"] for path in tmp_path.glob("wandb/offline-*/*.wandb")}) == 1
    capsys.readouterr()
    command("status", tmp_path)
    lines = capsys.readouterr().out
    assert "jobs: 6 finished" in lines
    assert lines.count("grpo: test accuracy") == 6


def test_evaluations_are_compared_as_their_runs_are(advantage, tmp_path):
    runs = [advantage / f"advantage={name},seed={seed}" for name in ARMS[:2] for seed in (0, 1)]
    for run in runs:
        command("evaluate", f"run={run}", f"hydra.run.dir='{tmp_path}/scores/{run.name}'")
    command("compare", *runs, "--out", tmp_path)

    def differences(folder):
        return {
            arm: (row["seeds"], row["mean"], row["difference"])
            for arm, row in table(folder).items()
        }

    command("compare", tmp_path / "scores", "--baseline", "advantage=zscore")
    assert differences(tmp_path / "scores") == differences(tmp_path)


def test_a_real_run_can_be_judged_along_its_way(advantage, tmp_path):
    command("compare", advantage, "--at", "tokens", "--out", tmp_path / "at")
    last = [Run(advantage / f"advantage=rank,seed={seed}").summary for seed in range(3)]
    scores = [x["stages"]["grpo"]["validations"][-1]["accuracy"] for x in last]
    assert float(table(tmp_path / "at")["advantage=rank"]["mean"]) == pytest.approx(
        100 * sum(scores) / 3
    )
    assert "seeds and examples" in (tmp_path / "at" / "comparison.md").read_text()


def test_jobs_share_a_reader_but_never_that_of_another_model_or_sweep(
    planted_data, llama, chat_model, tmp_path, monkeypatch
):
    loaded, load = [], LocalReader._load_decoder
    monkeypatch.setattr(
        LocalReader, "_load_decoder", lambda self: loaded.append(self.settings.name) or load(self)
    )
    untrained = [
        *planted_data,
        "grpo.epochs=0",
        "rce.epochs=0",
        "data.max_val=4",
        "data.max_test=4",
    ]
    grids = [
        (f"model.name={llama},{chat_model}", "reader.instruction=a,b"),
        (f"model.name={chat_model}", "reader.instruction=c,d"),
    ]
    for number, grid in enumerate(grids):
        folder = f"hydra.sweep.dir={tmp_path}/{number}"
        command("train", "--multirun", "logger=none", *untrained, *grid, folder)
    assert loaded == [str(llama), str(chat_model), str(chat_model)]

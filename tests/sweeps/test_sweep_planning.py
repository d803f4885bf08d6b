"""Which jobs a sweep runs: none if one is faulty, each distinct one once, and more if need be."""

import pytest

from lever_grpo.commands.training import Training
from tests.support import planted
from tests.support.commands import Run, command, composed, finish, refusal, start
from tests.support.sweeps import sweep, table

pytestmark = pytest.mark.slow

TINY = ("rce.epochs=0", "grpo.max_steps=2")


@pytest.fixture
def trained(monkeypatch):
    """The config of each job that trains in this process."""
    configs, run = [], Training.run
    monkeypatch.setattr(Training, "run", lambda self: (configs.append(self.config), run(self)))
    return configs


@pytest.fixture(scope="module")
def sequential(tmp_path_factory):
    """A sweep of one arm that is clearly better, and one that no look can tell from the margin."""
    files = planted.write_lever_plus(tmp_path_factory.mktemp("groups"), queries=600)
    settings = ("selector.width=32", "rce.epochs=0", "grpo.epochs=1", "sweep.margin=0.1")
    return (*files, *settings, "grpo.lr=1e-6,2e-6,3e-3", "sweep.max_seeds=4")


def test_seeds_go_to_the_unresolved_arms_alone_and_it_resumes(sequential, tmp_path, trained):
    rows = sweep(tmp_path, *sequential)
    found = [(row["seeds"], row["reading"]) for row in rows.values()]
    assert found == [("4", "baseline"), ("4", "unresolved"), ("3", "better")]
    assert "looking at 3 and 4 seeds" in (tmp_path / "comparison.md").read_text()
    command("compare", tmp_path, "--out", tmp_path / "later")
    assert table(tmp_path / "later") == rows

    (tmp_path / "10" / "summary.json").unlink()  # as if the last job had been killed
    trained.clear()
    assert sweep(tmp_path, *sequential) == rows
    assert [(config.grpo.lr, config.seed) for config in trained] == [(2e-6, 3)]


def test_it_ends_when_no_arm_is_unresolved(sequential, tmp_path, trained):
    rows = sweep(tmp_path, *sequential, "grpo.lr=1e-6,2e-6", "sweep.margin=10")
    assert (rows["grpo.lr=2e-06"]["reading"], len(trained)) == ("the same", 6)


def test_further_seeds_go_through_the_launcher(stored_task, tmp_path):
    line = (*stored_task, *TINY, "logger=none", "grpo.lr=1e-3,2e-3", "sweep.max_seeds=4")
    sweep(tmp_path, *line[:-1], "seed=0,1,2")  # which leaves the launcher only two jobs to train
    through = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweeper.max_batch_size=2")
    finish(start("train", "--multirun", *line, *through, f"hydra.sweep.dir={tmp_path}"))
    assert [row["seeds"] for row in table(tmp_path).values()] == ["4", "4"]


def test_arms_that_cannot_differ_are_named_and_run_once(chat_task, tmp_path, trained, capsys):
    sweep(tmp_path, *chat_task, "clip=ppo,higher,none")
    said = "clip=higher and clip=none can't differ from clip=ppo"
    assert said in " ".join(capsys.readouterr().err.split())
    assert "grpo.updates_per_rollout=2" in (tmp_path / "comparison.html").read_text()
    assert [config.clip.name for config in trained] == ["ppo"]


@pytest.mark.parametrize("experiment", ["selector", "math"])
@pytest.mark.parametrize("name", ["advantage", "clip", "curriculum", "kl", "lr", "method"])
def test_no_shipped_sweep_has_an_empty_arm(name, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr("lever_grpo.commands.launching._launch_and_train", None)
    with pytest.raises(TypeError):  # from the first job, after the sweep has been planned
        sweep(tmp_path, f"sweep={name}", f"experiment={experiment}", "seed=0")
    assert '"identical_arms": []' in (tmp_path / "sweep.json").read_text()


def test_the_methods_sweep_runs_each_papers_recipe(chat_task, tmp_path, trained):
    rows = sweep(tmp_path, "sweep=method", *chat_task, "grpo.max_steps=2", "seed=0")
    methods = ["grpo", "dr_grpo", "dapo", "gspo", "cispo"]
    assert [*rows] == [f"method={name}" for name in methods]
    assert [x.clip for x in trained] == [composed(f"method={name}").clip for name in methods]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "grpo.lr=1e-3,-1 seed=0,1",
            "should be greater than 0. (2 jobs, such as grpo.lr=-1,seed=0)",
        ),
        ("kl=fixed,none kl.beta=0.1", "only with kl=adaptive or kl=fixed. (the job kl=none)"),
        ("loss.name=ppo,none.py:loss", "Can't load none.py"),
        ("grpo.lr=1e-3,2e-3 sweep.baseline=low", "is not one of: grpo.lr=0.001; grpo.lr=0.002"),
        ("seed=0,1 sweep.metric=avg@8", "needs eval.samples"),
        ("seed=0,1,2,3 sweep.max_seeds=3", "is below the 4 seeds given"),
        ("data.seed=0,1 sweep.max_seeds=6", "won't have the same rows"),
    ],
)
def test_a_refusal_comes_before_any_job(stored_task, tmp_path, trained, overrides, message):
    line = ("--multirun", *stored_task, *overrides.split(), f"hydra.sweep.dir={tmp_path}/sweep")
    assert message in refusal("train", *line)
    assert not trained
    assert not (tmp_path / "sweep").exists()


def test_more_seeds_or_arms_keep_the_numbered_jobs(stored_task, tmp_path, trained):
    sweep(tmp_path, *stored_task, *TINY, "grpo.lr=1e-3,2e-3", "seed=0")
    second = Run(tmp_path / "1").files()
    rows = sweep(tmp_path, *stored_task, *TINY, "grpo.lr=3e-3,1e-3,2e-3", "seed=0,1")
    assert [row["seeds"] for row in rows.values()] == ["2"] * 3
    assert (len(trained), Run(tmp_path / "1").files()) == (6, second)


def test_only_a_change_to_the_reward_itself_orphans_its_jobs(chat_task, tmp_path, trained):
    source = "def length(completions, **_):\n    return [len(str(x)) % 3 for x in completions]\n"
    (file := tmp_path / "rewards.py").write_text(source)
    line = (*chat_task, f"reward.functions=[{file}:length]", "doctor.enabled=false")
    sweep(tmp_path / "s", *line, "seed=0")
    file.write_text(f"{source}\ndef unrelated():\n    pass\n")
    sweep(tmp_path / "s", *line, "seed=0,1")
    assert [config.seed for config in trained] == [0, 1]
    file.write_text(source.replace("3", "4"))
    with pytest.raises(SystemExit, match=r"before the content of .*rewards.py:length"):
        sweep(tmp_path / "s", *line, "seed=2,1,0")
    assert len(trained) == 2

"""Users' code in worker processes: what it is given, and what becomes of it when it misbehaves."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import lever_grpo
from lever_grpo.engine.local.model_runner import ModelRunner
from lever_grpo.errors import UserError
from lever_grpo.workers import process
from tests.support.episodes import ROWS, Player, call, save_with_real_template

CODE = Path(__file__).with_name("misbehaving.py")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_with_real_template(tmp_path_factory.mktemp("qwen"), "qwen2_5")


@pytest.fixture(scope="module")
def with_tools(qwen):
    tools = f"environment.tools=[{CODE}:do,{CODE}:echo,{CODE}:meet]"
    player = Player(qwen, tools, "environment.timeout=1", "sampling.max_new_tokens=900")
    yield player
    player.task.close()


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(process, "_GRACE", 0.5)


def observed(rollout):
    return [message["content"] for message in rollout.episode.messages if message["role"] == "tool"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(note):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(is_running(int(pid)) for pid in note.read_text().split())


def rewards_of(player, examples=4, count=2):
    groups = player.play("done", examples=examples, count=count)
    return player.task.compute_rewards(player.task.train[:examples], groups)


@pytest.mark.parametrize(
    ("what", "error"),
    [
        ("hold the GIL", "no result within 1 seconds"),
        ("block the loop", "no result within 1 seconds"),
        ("crash", "its process got SIGSEGV"),
        ("exit at once", "its process exited"),
    ],
)
def test_a_tool_that_hangs_or_crashes_is_an_error_and_leaves_no_process(
    with_tools, tmp_path, what, error
):
    note = tmp_path / "pids"
    [[rollout]] = with_tools.play(call("do", what=what, note=str(note)), call("echo", x=3), "ok")
    assert observed(rollout) == [str({"error": error}), "3"]
    assert rollout.episode.counts()["failed_calls"] == 1
    wait_until(lambda: have_ended(note))


def test_a_coroutine_that_times_out_and_an_exit_cost_no_worker(with_tools):
    steps = ("pid", "wait", "exit", "pid")
    [[rollout]] = with_tools.play(*(call("do", what=what) for what in steps), "ok")
    first, waited, exited, last = observed(rollout)
    assert first == last != str(os.getpid())
    assert "no result within" in waited
    assert "SystemExit(0)" in exited


def test_each_call_has_its_own_output_and_its_own_seed(with_tools):
    def play():
        turns = lambda row: call("echo", x=row, seconds=0.05), call("do", what="draw"), "ok"
        return list(map(observed, with_tools.play(*turns, count=6)[0]))

    first = play()
    assert [output for output, _ in first] == list("012345")
    assert len({draw for _, draw in first}) == 6
    assert play() == first


def test_slow_tools_get_more_workers(qwen, tmp_path):
    player = Player(qwen, f"environment.tools=[{CODE}:meet]")
    [group] = player.play(call("meet", folder=str(tmp_path)), "ok", count=4)
    assert list(map(observed, group)) == [["4"]] * 4


def test_slow_environments_get_a_worker_each_from_the_first_evaluation_on(chat_model):
    player = Player(chat_model, f"environment.factory={CODE}:Slow")
    # An empty stop string ends every reply at its first token.
    player.runner.sampler.settings = player.config.sampling.model_copy(update={"stop": [""]})
    rollouts = player.runner.greedy(player.task.train[:4])
    assert len({rollout.episode.reward for rollout in rollouts}) == 4


def test_a_killed_workers_environments_come_back_with_their_state(qwen):
    code = f"environment.factory={CODE}:Tally", f"reward.functions=[{CODE}:totals]"
    player = Player(qwen, *code, "environment.timeout=1")
    second = lambda row: call("add", n=-1 if row == 1 else 10)  # noqa: E731
    groups = player.play(lambda row: call("add", n=row), second, call("add", n=100), "ok", count=3)
    [results] = player.task.compute_rewards(player.task.train[:1], groups)
    assert "no result within" in observed(groups[0][1])[1]
    assert [x.terms for x in results] == [{"totals": n, "environment": n} for n in (110, 101, 112)]
    assert results[0].metrics["pid"] != os.getpid()


def test_an_environment_that_comes_back_otherwise_is_unscored_and_the_run_goes_on(qwen, capsys):
    player = Player(qwen, f"environment.factory={CODE}:Forgetful", "environment.timeout=1")
    groups = player.play(call("add", n=-1), "ok")
    [[result]] = player.task.compute_rewards(player.task.train[:1], groups)
    assert result.reward is None
    assert "made again it answered differently" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_an_async_reset_poses_one_problem_to_a_group(qwen, isolation):
    player = Player(qwen, f"environment.factory={CODE}:Tally", f"execution.isolation={isolation}")
    groups = player.play("ok", examples=3, count=4)
    problems = [{rollout.episode.first_observation for rollout in group} for group in groups]
    assert list(map(len, problems)) == [1, 1, 1]
    assert len(set.union(*problems)) == 3


def test_a_reward_gives_the_same_in_a_worker_as_in_the_trainer(qwen):
    results = {}
    for isolation in ("auto", "none"):
        settings = f"reward.functions=[{CODE}:inspecting]", f"execution.isolation={isolation}"
        player = Player(qwen, *settings, f"environment.tools=[{CODE}:echo]")
        player.task.begin_step(7, 10, 0)
        results[isolation] = [result for group in rewards_of(player) for result in group]
        assert all(example.row.prompt for example in player.task.train)
    apart, within = results.values()
    assert [x.reward for x in apart] == [x.reward for x in within]
    assert len({x.reward for x in apart}) == 8
    assert apart[0].metrics["pid"] != within[0].metrics["pid"] == os.getpid()
    assert apart[0].metrics["step"] == 7


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            "raise",
            r"ZeroDivisionError.*row \d+\.(.|\n)*in failing\n(.|\n)*return 1 / \(answer % 2\)",
        ),
        ("exit", r"raised SystemExit\(0\) at .*misbehaving.py:\d+, on .*row \d+"),
        ("crash", r"had its worker ended by SIGSEGV, on .*row \d+"),
        ("hold the GIL", r"took longer than reward.timeout=0.5 seconds, on .*row \d+"),
    ],
)
def test_a_failing_reward_follows_on_error(qwen, how, message):
    settings = [f"reward.functions=[{CODE}:failing]", "reward.retries=0", "reward.timeout=0.5"]
    rows = [row | {"how": how} for row in ROWS]
    player = Player(qwen, *settings, f"environment.tools=[{CODE}:echo]", rows=rows)
    with pytest.raises(UserError, match=message) as error:
        rewards_of(player)
    assert "lever_grpo/" not in str(error.value)
    function = player.task.rewards.functions["failing"]
    function.settings = function.settings.model_copy(update={"on_error": "skip"})
    expected = [1.0 if x.row.columns["answer"] % 2 else None for x in player.task.train[:4]]
    assert [group[0].reward for group in rewards_of(player)] == expected


def test_a_group_is_scored_while_the_others_still_sample(chat_model, tmp_path, monkeypatch):
    def decode_after_scoring(runner, sequences, steps):
        if ended:
            wait_until(note.exists)
            waits.append(len(sequences))
        return decode(runner, sequences, steps)

    note, ended, waits, decode = tmp_path / "scored", [], [], ModelRunner.decode
    rows = [row | {"note": str(note)} for row in ROWS]
    settings = f"reward.functions=[{CODE}:noting]", "sampling.stop=[a,e,o,i,t,s,n,r]"
    player = Player(chat_model, *settings, rows=rows)
    examples, begin = player.task.train[:6], player.task.early_scoring(None)
    player.runner.greedy(examples[:1])
    monkeypatch.setattr(ModelRunner, "decode", decode_after_scoring)
    on_group = lambda *group: ended.append(begin(*group))  # noqa: E731
    groups = player.runner.rollouts(examples, 2, range(6), on_group=on_group)
    assert waits
    wait_until(
        lambda: all(x.done() for x in player.task.rewards.functions["noting"]._begun.values())
    )
    note.unlink()
    player.task.compute_rewards(examples, groups, range(6))
    assert not note.exists()


HOLDS_A_WORKER = """
import sys
from lever_grpo.episodes.jobs import call_tool
from lever_grpo.workers.calls import Call, Code
from lever_grpo.workers.pool import ProcessPool

arguments = sys.argv[1], 0, {"what": "hold the GIL", "note": sys.argv[2]}
pool = ProcessPool(1)
assert not {"torch", "transformers", "pydantic"} & set(sys.modules)
pool.submit(Call(call_tool, Code(sys.argv[1]), arguments)).result()
"""


def test_no_process_outlives_a_run_that_gets_sigkill(tmp_path):
    note = tmp_path / "pids"
    with subprocess.Popen([sys.executable, "-c", HOLDS_A_WORKER, f"{CODE}:do", note]) as run:
        wait_until(lambda: note.exists() and note.read_text())
        assert not have_ended(note)
        run.kill()
    wait_until(lambda: have_ended(note))


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_fit_runs_a_file_as_it_is_now_and_leaves_no_worker(chat_task, tmp_path, isolation):
    before = set(psutil.Process().children(recursive=True))
    for value in (1, 200):
        code = f"def r(completion_ids):\n    return [{value}] * len(completion_ids)\n"
        (tmp_path / "r.py").write_text(code)
        settings = [f"reward.functions=[{tmp_path}/r.py:r]", f"execution.isolation={isolation}"]
        line = [*chat_task, *settings, "grpo.max_steps=1", "logger=none"]
        run = lever_grpo.fit(line, output_dir=tmp_path / str(value))
        assert run.summary["eval"]["start"]["reward"] == value
        assert set(psutil.Process().children(recursive=True)) <= before


def test_objects_stay_in_the_trainer_unless_the_user_asks(qwen):
    def where() -> int:
        """Say which process this is."""
        calls.append(1)
        return os.getpid()

    calls = []
    for isolation, is_here in (("auto", True), ("process", False)):
        player = Player(qwen, f"execution.isolation={isolation}", tools=[where])
        assert (observed(player.play(call("where"), "ok")[0][0]) == [str(os.getpid())]) == is_here
    assert calls == [1]


def test_a_tool_may_be_a_json_schema_and_a_function(qwen, tmp_path):
    (tmp_path / "listed.py").write_text(
        "parameters = {'type': 'object', 'properties': {'text': {'type': 'string'}}}\n"
        "async def shout(**arguments): return arguments['text'].upper()\n"
        "TOOLS = [({'name': 'loud', 'description': 'Shouts.', 'parameters': parameters}, shout)]\n"
    )
    player = Player(qwen, f"environment.tools=[{tmp_path}/listed.py:TOOLS,{CODE}:echo]")
    assert "Shouts." in player.renderer.decode(player.task.train[0].tokens)
    [[rollout]] = player.play(call("loud", text="hi"), call("echo", x=1), "ok")
    assert observed(rollout) == ["HI", "1"]

"""Tools and environments as users write them, and as they go wrong."""

import asyncio
import random
import signal
import sys
import threading
import time

import pytest

from lever_grpo.errors import UserError
from tests.support.episodes import ROWS, Player, add, call
from tests.support.vision import noise


def misbehave(how: str) -> str:
    """Go wrong.

    Args:
        how: In which way.
    """
    return {
        "raise": lambda: 1 / 0,
        "exit": lambda: sys.exit(3),
        "hang": lambda: time.sleep(30),
        "hang async": lambda: asyncio.sleep(30),
        "vast": lambda: "long " * 10**6,
        "vast error": lambda: {}["long " * 10**6],
        "surrogate": lambda: "half \ud800",
        "image": lambda: noise(0),
        "records": lambda: [{"type": "text", "rows": 3}],
    }[how]()


@pytest.fixture(
    scope="module", params=["environment.concurrency=64", "execution.isolation=process"]
)
def player(qwen, request):
    limits = ("environment.timeout=0.5", "environment.max_observation_tokens=120")
    return Player(qwen, *limits, request.param, tools=[add, misbehave])


@pytest.mark.parametrize(
    ("reply", "outcome", "observed"),
    [
        (call("misbehave", how="raise"), "failed", "{'error': 'division by zero'}"),
        (call("misbehave", how="exit"), "failed", "SystemExit(3)"),
        (call("misbehave", how="hang"), "failed", "no result within 0.5 seconds"),
        (call("misbehave", how="hang async"), "failed", "no result within 0.5 seconds"),
        (call("misbehave", how="vast"), "ok", "[cut off]"),
        (call("misbehave", how="vast error"), "failed", "[cut off]"),
        (call("misbehave", how="surrogate"), "ok", "half ?"),
        (call("misbehave", how="image"), "failed", "environment.images=true"),
        (call("misbehave", how="records"), "ok", "[{'type': 'text', 'rows': 3}]"),
        (call("subtract"), "invalid", "no tool subtract, only add, misbehave"),
        (call(a=1), "invalid", "missing a required argument: 'b'"),
        ('<tool_call>{"name": </tool_call>', "invalid", "could not be parsed"),
        ("<tool_call>[1]</tool_call>", "invalid", "names no tool"),
        ('<tool_call>{"name": "add", "arguments": 1}</tool_call>', "invalid", "not an object"),
    ],
)
def test_a_bad_call_is_an_observation_and_the_episode_goes_on(player, reply, outcome, observed):
    episode = player.episode(reply, call(a=1, b=2), "3")
    assert [each.outcome for each in episode.calls] == [outcome, "ok"]
    assert observed in episode.messages[1]["content"]
    assert len(episode.observations[0]) < 170
    assert episode.counts() == {
        "turns": 3,
        "calls": 2,
        "failed_calls": outcome != "ok",
        "cut_observations": observed == "[cut off]",
    }


def test_an_episode_that_reaches_a_limit_is_truncated(qwen):
    turn, length = call(a=1, b=2), len(call(a=1, b=2)) - 20
    ends = {}
    for limit in (
        "environment.max_turns=2",
        *(f"sampling.max_new_tokens={length + x}" for x in (9, 50)),
    ):
        player = Player(qwen, limit, tools=[add])
        [[rollout]] = player.play(turn, turn, turn)
        assert rollout.truncated
        assert rollout.loss_mask[-1]
        assert len(rollout.actions) <= player.config.sampling.max_new_tokens
        ends[limit] = rollout.episode.counts()["turns"]
    assert [*ends.values()] == [2, 1, 2]
    assert not Player(qwen, "environment.max_turns=2", tools=[add]).play(turn, "3")[0][0].truncated


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tools_of_all_episodes_run_at_once(qwen, is_async):
    barrier, async_barrier = threading.Barrier(6), asyncio.Barrier(6)

    def meet() -> int:
        """Wait for the others."""
        return barrier.wait(20)

    async def gather() -> int:
        """Wait for the others."""
        return await async_barrier.wait()

    tool = gather if is_async else meet
    player = Player(qwen, *["environment.concurrency=6"] * (not is_async), tools=[tool])
    groups = player.play(call(tool.__name__), "ok", examples=2, count=3)
    assert {x.episode.messages[1]["content"] for group in groups for x in group} == set("012345")


def test_without_concurrency_a_tool_may_use_signals(qwen):
    def ring() -> str:
        """Set a handler."""
        return signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))

    player = Player(qwen, tools=[ring])
    assert player.episode(call("ring"), "ok").calls[0].outcome == "ok"


def counter_class(fails_in=""):
    """Return an environment in TRL's style, whose class lists its open instances."""

    class Counter:
        opened = []  # noqa: RUF012

        def __init__(self):
            self.opened.append(self)
            self.threads = {threading.get_ident()}

        def reset(self, **row):
            assert fails_in != "reset" or row["answer"] % 2
            self.count, self.row = 0, row
            return f" Secret {random.randrange(10**6)}."

        def increment(self, step: int) -> int:
            """Raise the counter.

            Args:
                step: By how much.
            """
            self.threads.add(threading.get_ident())
            self.count += step
            return self.count

        async def get_reward(self):
            return "much" if fails_in == "get_reward" and not self.row["answer"] % 2 else self.count

        def close(self):
            self.opened.remove(self)

    return Counter


def test_an_environment_written_for_trl(qwen):
    def seen(prompts, completions, environments, answer):
        assert prompts[0][0]["content"].startswith(f"Add {answer[0]} up. Secret ")
        assert [x["role"] for x in completions[0]] == ["assistant", "tool", "tool", "assistant"]
        assert completions[0][0]["tool_calls"][1]["function"]["name"] == "add"
        return [-each.count / 2 for each in environments]

    player = Player(qwen, tools=[add], factory=(made := counter_class()), rewards=[seen])
    turn = lambda row: call("increment", step=row + 1) + "\n" + call(a=1, b=1)  # noqa: E731
    groups = player.play(turn, "done", examples=2, count=2)
    results = player.task.compute_rewards(player.task.train[:2], groups)
    terms = [result.terms for group in results for result in group]
    assert terms == [{"seen": -n / 2, "environment": n} for n in (1, 2, 3, 4)]
    assert [len(x.episode.environment.value.threads) for x in groups[0]] == [1, 1]
    assert made.opened == []
    secrets = [[x.episode.first_observation for x in group] for group in groups]
    assert secrets[0][0] == secrets[0][1] != secrets[1][0]
    assert player.episode("done").first_observation == secrets[0][0]


@pytest.mark.parametrize("hook", ["reset", "get_reward"])
def test_a_failing_environment_obeys_on_error_and_is_closed(qwen, hook):
    made = counter_class(hook)
    with pytest.raises(UserError, match=r"The environment fit:made .*, on .*row \d+\. reward.on"):
        Player(qwen, factory=made).play("done", examples=6)
    assert made.opened == []
    player = Player(qwen, "reward.on_error=skip", factory=made)
    examples = player.task.train[:6]
    results = player.task.compute_rewards(examples, player.play("done", examples=6))
    assert [x.reward for [x] in results] == [
        0 if x.row.columns["answer"] % 2 else None for x in examples
    ]
    assert made.opened == []


def test_environments_are_closed_when_sampling_is_interrupted(qwen):
    def interrupt(row):
        raise KeyboardInterrupt

    player = Player(qwen, factory=(made := counter_class()))
    with pytest.raises(KeyboardInterrupt):
        player.play(call("increment", step=1), interrupt, count=3)
    assert made.opened == []


def test_rows_with_one_prompt_are_distinct_if_their_environments_are(qwen):
    rows = [row | {"prompt": "Count."} for row in ROWS]
    task = Player(qwen, rows=rows, factory=counter_class()).task
    assert sorted(x.row.columns["answer"] for x in (*task.train, *task.val, *task.test)) == [
        *range(12)
    ]


def test_a_rows_tools_are_the_only_ones_that_it_shows_and_may_call(qwen):
    rows = [row | {"tools": [{"name": "add", "description": "Only this."}]} for row in ROWS]
    player = Player(qwen, rows=rows, tools=[add, misbehave])
    prompt = player.renderer.decode(player.task.train[0].tokens)
    assert "Only this." in prompt
    assert "misbehave" not in prompt
    assert player.episode(call("misbehave", how="raise"), "no").calls[0].outcome == "invalid"
    with pytest.raises(UserError, match="its tools column has add, which is no tool of the run's"):
        Player(qwen, rows=rows, tools=[misbehave])


def undocumented(a: int) -> int:
    return a


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [undocumented]}, "undocumented can't be a tool: .* docstring"),
        ({"tools": [add, add]}, "two tools named add"),
        ({"factory": object}, "has no method reset"),
        ({"factory": lambda: 1 / 0}, "raised ZeroDivisionError.*test_environments.py"),
    ],
)
def test_what_cant_be_a_tool_or_an_environment_is_refused(qwen, arguments, message):
    with pytest.raises(UserError, match=message):
        Player(qwen, **arguments)

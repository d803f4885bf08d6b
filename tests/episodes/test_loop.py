"""When an episode's calls and turns happen, among those of the others."""

import asyncio
import threading
import time

import pytest

from lever_grpo.engine.local.model_runner import ModelRunner
from tests.support.episodes import Player

STOPS = "sampling.stop=[a,e,o,i,t,s,n,r]"
AT_ONCE = "environment.concurrency=8"


def chatter(on_reply):
    """Return an environment of three turns, which calls a function with its index and turn."""

    class Chatter:
        def reset(self, rollout):
            self.index, self.turn = rollout, 0

        def on_reply(self, messages):
            self.turn += 1
            on_reply(self.index, self.turn)
            return None if self.turn == 3 else "Go on."

        def get_reward(self):
            return 0.0

    return Chatter


def test_a_call_starts_while_the_other_episodes_still_sample(chat_model, monkeypatch):
    def waiting(runner, sequences, steps):
        if len(sequences) < 8 and not waits:
            waits.append(called.wait(timeout=10))
        return decode(runner, sequences, steps)

    called, waits, decode = threading.Event(), [], ModelRunner.decode
    player = Player(chat_model, STOPS, factory=chatter(lambda *_: called.set()))
    player.play()
    called.clear()
    monkeypatch.setattr(ModelRunner, "decode", waiting)
    player.play(count=8)
    assert waits == [True]


def test_ahead_no_episode_waits_for_anothers_call(chat_model):
    def on_reply(index, turn):
        if (index, turn) == (0, 1):
            waits.append(has_ended.wait(timeout=10))
        if (index, turn) == (1, 3):
            has_ended.set()

    has_ended, waits = threading.Event(), []
    player = Player(chat_model, STOPS, AT_ONCE, factory=chatter(on_reply))
    started = player.runner.start_ahead(player.task.train[:1], 2, [0], due=1)
    [group] = player.runner.loop.wait(started, ahead=True)
    assert waits == [True]
    assert [rollout.episode.counts()["turns"] for rollout in group] == [3, 3]


def test_otherwise_no_log_prob_depends_on_how_long_the_calls_take(chat_model):
    def log_probs(seconds):
        factory = chatter(lambda index, _: time.sleep(seconds(index)))
        [group] = Player(chat_model, STOPS, AT_ONCE, factory=factory).play(count=6)
        return [rollout.log_probs for rollout in group]

    assert log_probs(lambda index: index / 100) == log_probs(lambda index: (6 - index) / 100)


def test_each_turn_keeps_the_version_of_its_weights(chat_model):
    def update(index, turn):
        player.runner.sampler.update_weights((), turn)

    player = Player(chat_model, STOPS, "environment.concurrency=0", factory=chatter(update))
    [[rollout]] = player.play()
    assert len(rollout.versions) == len(rollout.actions)
    assert list(dict.fromkeys(rollout.at_chosen(rollout.versions))) == [0, 1, 2]


@pytest.mark.parametrize("concurrency", [0, 4])
def test_episodes_run_inside_a_notebooks_event_loop(chat_model, concurrency):
    async def cell():
        return player.play(count=2)

    settings = (STOPS, f"environment.concurrency={concurrency}")
    player = Player(chat_model, *settings, factory=chatter(lambda *_: None))
    assert asyncio.run(cell()) == player.play(count=2)

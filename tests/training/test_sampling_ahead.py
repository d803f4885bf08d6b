"""Sampling later steps' groups ahead of their use, on the local engine."""

from statistics import fmean

import pytest
from pytorch_lightning import Callback

import lever_grpo
from lever_grpo.training.groups import GroupCollector
from tests.support.commands import Run, command, refusal
from tests.support.episodes import GAME, Echo
from tests.support.ranks import STRATEGIES

pytestmark = pytest.mark.slow

AHEAD = "sampler.max_staleness=3"
UNEVEN = ("sampling.max_new_tokens=200", "sampling.stop=[a,e,i,o,u,t]", "grpo.prompts_per_step=3")


@pytest.fixture
def collected(monkeypatch):
    """The groups of each step, in order."""

    def noting(collector, *arguments):
        groups, metrics = collect(collector, *arguments)
        steps.append(groups)
        return groups, metrics

    steps, collect = [], GroupCollector.collect
    monkeypatch.setattr(GroupCollector, "collect", noting)
    return steps


def examples_of(steps):
    return [[group.example.id for group in groups] for groups in steps]


def test_it_learns_with_stale_tokens_corrected(train, chat_task):
    short = ("sampling.max_new_tokens=2", "grpo.group_size=16", "lora.targets=all-linear")
    run = train(*chat_task, AHEAD, *short, "grpo.max_steps=40")
    rewards = run.curve("reward/mean")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.15
    assert max(run.curve("staleness/max")) == 3
    assert 0.3 < min(run.curve("importance/ess")) < 0.999
    assert not run.findings("stop")


def test_uneven_answers_need_far_fewer_decoding_steps_and_none_is_dropped(
    train, chat_task, collected
):
    settings = (*chat_task, *UNEVEN, "grpo.max_steps=12", "grpo.lr=1e-9", "doctor.enabled=false")
    in_step, ahead = train(*settings), train(*settings, AHEAD)
    assert [[x.rollouts for x in groups] for groups in collected[:12]] == [
        [x.rollouts for x in groups] for groups in collected[12:]
    ]
    assert in_step.curve("engine/decode_steps") == [x - 1 for x in in_step.curve("length/max")]
    steps = [sum(run.curve("engine/decode_steps")) for run in (in_step, ahead)]
    assert steps[0] > 2.5 * steps[1]


def test_unfinished_rollouts_go_on_under_the_new_weights(train, chat_task, collected):
    settings = (*UNEVEN, "sampling.batch_size=16", "grpo.max_steps=8", "grpo.eval_every=2")
    run = train(*chat_task, AHEAD, *settings)
    versions = [[x.versions for group in groups for x in group.rollouts] for groups in collected]
    assert any(len(set(each)) > 1 for step in versions for each in step)
    for number, step in enumerate(versions):
        assert all(list(each) == sorted(each) for each in step)
        ages = [number - version for each in step for version in each]
        assert 0 <= min(ages) <= max(ages) == run.curve("staleness/max")[number] <= 3
        assert fmean(ages) == pytest.approx(run.curve("staleness")[number])


def test_validation_leaves_the_groups_that_were_begun_ahead_as_they_are(train, chat_task):
    settings = (*chat_task, AHEAD, *UNEVEN, "sampling.batch_size=16", "grpo.max_steps=6")
    rarely, often = (train(*settings, f"grpo.eval_every={every}") for every in (99, 1))
    for key in ("staleness", "engine/decode_steps", "reward/mean"):
        assert often.curve(key) == rarely.curve(key)


def test_a_resume_loses_and_repeats_no_example(train, chat_task, collected):
    settings = (*chat_task, AHEAD, *UNEVEN, "sampling.batch_size=16")
    train(*settings, "grpo.max_steps=7")
    run = train(*settings, "grpo.max_steps=3")
    command("train", f"resume={run.path}", "grpo.max_steps=7")
    assert examples_of(collected[7:]) == examples_of(collected[:7])
    assert run.curve("staleness")[3] == 0


def test_a_stage_that_ends_early_closes_the_episodes_that_it_began(chat_model, tmp_path):
    class Closing(Echo):
        def reset(self, seed):
            opened.append(self)
            return super().reset(seed)

        def close(self):
            closed.append(self)

    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            unfinished.append(len({*opened} - {*closed}))
            trainer.should_stop = True

    opened, closed, unfinished = [], [], []
    settings = [f"model.name={chat_model}"] + [x for x in GAME if "factory" not in x]
    settings += [AHEAD, "sampling.batch_size=4", "logger=none", "doctor.enabled=false"]
    lever_grpo.fit(settings, environment_factory=Closing, callbacks=[Stop()], output_dir=tmp_path)
    assert unfinished[0] > 0
    assert {*opened} <= {*closed}


def test_two_ranks_sample_ahead_over_sharded_weights(chat_task, pair, tmp_path):
    ranks = (*STRATEGIES["fsdp"].split(), "trainer.accelerator=cpu", "logger=none")
    settings = (*chat_task, AHEAD, *UNEVEN, "sampling.batch_size=8", "grpo.max_steps=5")
    status, output = pair.run("train", *settings, *ranks, f"hydra.run.dir={tmp_path}")
    assert status == 0, output
    run = Run(tmp_path)
    assert run.curve("logprob_gap")[0] < 1e-4
    assert 0 < max(run.curve("staleness/max")) <= 3


def test_a_selector_is_refused(stored_task, tmp_path):
    message = refusal("train", *stored_task, AHEAD, f"hydra.run.dir={tmp_path}")
    assert "sampler.max_staleness" in message

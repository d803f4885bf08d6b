"""The adaptive curriculum."""

from collections import Counter
from statistics import fmean
from unittest import mock

import pytest

from lever_grpo.core.rollouts import Example, Group, RewardResult
from lever_grpo.training.grpo import GRPOModule
from lever_grpo.training.plan import Epochs
from lever_grpo.training.success_memory import SuccessMemory
from tests.support.commands import Run, command, composed, read_lines, refusal

SETTINGS = composed("experiment=custom", "curriculum=adaptive").curriculum
EXAMPLES = [Example(id=i, task="ab"[i % 2]) for i in range(120)]


def follow(success_of, batches=150):
    """Return the planned and the chosen positions of each batch, given each example's success."""
    memory, plan = (
        SuccessMemory(SETTINGS, EXAMPLES, 0),
        Epochs(EXAMPLES, 4, seed=0, mix={}, epochs=9),
    )
    planned, chosen = [plan[index].positions for index in range(batches)], []
    for index, positions in enumerate(planned):
        chosen.append(memory.choose(index, positions))
        results = ([RewardResult(0, n < 4 * success_of(i)) for n in range(4)] for i in chosen[-1])
        memory.remember(
            index, [Group(EXAMPLES[i], [], x) for i, x in zip(chosen[-1], results, strict=True)]
        )
    return planned, chosen


def test_solved_prompts_retire_and_hopeless_ones_are_revisited_rarely():
    planned, chosen = follow(lambda i: (0, 0.5, 1)[i % 3])
    visits = Counter(i for batch in chosen for i in batch)
    hopeless, partly, solved = ([visits[i] for i in range(kind, 120, 3)] for kind in range(3))
    assert max(solved) == 1
    assert 1.1 < fmean(hopeless) < 2
    assert sum(partly) > 0.75 * 600
    for before, after in zip(planned, chosen, strict=True):
        assert [i % 2 for i in before] == [i % 2 for i in after]  # each task keeps its share
        assert len(set(after)) == 4


@pytest.mark.parametrize("success", [0, 0.5, 1])
def test_prompts_that_are_all_alike_keep_their_plan(success):
    planned, chosen = follow(lambda _: success)
    assert chosen == planned


def test_it_needs_fresh_samples():
    assert "Set grpo.mode=online" in refusal("train", "curriculum=adaptive")


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resumed_run_makes_the_same_choices(train, chat_task, staleness):
    def examples(run):
        return [line["example"] for line in read_lines(run.path / "completions.jsonl")]

    settings = [*chat_task, "reward.correct_at=0.25", "data.max_train=16", "grpo.lr=1e-9"]
    settings += ["completions.every_steps=1", f"sampler.max_staleness={staleness}"]
    plain = train(*settings, "grpo.max_steps=10")
    whole = train(*settings, "curriculum=adaptive", "grpo.max_steps=10")
    assert examples(whole) != examples(plain)
    assert whole.curve("curriculum/hopeless")[-1] > 0

    class Stop(Exception):
        pass

    def stopping(module, batch):
        if module.steps_done == 6:
            raise Stop
        return step(module, batch)

    step, folder = GRPOModule.training_step, whole.path.with_name(f"broken{staleness}")
    settings += ["curriculum=adaptive", "grpo.max_steps=10", "checkpoint.every_seconds=0"]
    with mock.patch.object(GRPOModule, "training_step", stopping), pytest.raises(Stop):
        train(*settings, folder=folder)
    command("train", f"resume={folder}")
    assert examples(Run(folder)) == examples(whole)
    assert staleness or Run(folder).last_weights().equal(whole.last_weights())

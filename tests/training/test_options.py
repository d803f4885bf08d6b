"""No setting is accepted and then ignored."""

import itertools

import pytest

from lever_grpo.config.files import CONF

pytestmark = pytest.mark.slow

BASE = ("rce.epochs=1", "rce.lr=1e-3", "grpo.epochs=2", "grpo.lr=3e-3", "grpo.ratio=sequence")
BASE += ("checkpoint.metric=last",)


def assert_all_differ(results):
    for (a, first), (b, second) in itertools.combinations(results.items(), 2):
        same = first.shape == second.shape and (first - second).abs().max() < 1e-5
        assert not same, f"{a} and {b} give the same weights"


@pytest.mark.parametrize("group", ["advantage", "clip", "kl", "lr", "reward", "curriculum"])
def test_each_option_of_a_group_gives_its_own_weights(train, stored_task, group):
    not_for_stored_groups = {"reward=functions", "curriculum=adaptive"}
    options = {f"{group}={x.stem}" for x in (CONF / group).glob("*.yaml")} - not_for_stored_groups
    assert len(options) >= 3
    assert_all_differ(
        {option: train(*stored_task, *BASE, option).last_weights() for option in options}
    )


@pytest.mark.parametrize(
    "settings",
    [
        "seed=1 data.seed=1 data.max_train=40 sampling.temperature=2",
        "rce.lr=2e-3 rce.epochs=2 rce.temp_start=1 rce.temp_end=0.1 rce.prompts_per_step=8",
        "rce.skip_failed_groups=false kl.beta=1 clip.low=0.01 clip.high=0.01 lr.warmup_steps=3",
        "advantage.scale=0.1 advantage.limit=0.5 advantage.std_floor=2 reward.soft_weight=3",
        "grpo.ratio=token grpo.prompts_per_step=8 grpo.max_steps=3",
        "optimizer.weight_decay=0.5 optimizer.max_grad_norm=0.01 selector.freeze_backbone=true",
    ],
)
def test_each_key_changes_the_weights(train, stored_task, settings):
    changes = ["seed=0", *settings.split()]
    assert_all_differ(
        {change: train(*stored_task, *BASE, change).last_weights() for change in changes}
    )


def test_each_key_of_the_text_task_changes_the_weights(train, text_task):
    changes = "seed=0 selector.shots=1 selector.pool=nearest selector.pool=random selector.layers=0"
    changes += " selector.use_answers=false collect.max_prompts=60 collect.methods=[nearest,beam]"
    changes += " grpo.mode=online grpo.online_steps=1 grpo.group_size=2"
    base = (*text_task, "data.max_train=24", "data.max_test=4", "data.max_val=4", *BASE)
    assert_all_differ({change: train(*base, change).last_weights() for change in changes.split()})


def test_the_budget_of_prompts_goes_to_more_queries_before_larger_groups(train, text_task, capsys):
    for budget, expected in [(40, "2 selections for 20 of 30"), (90, "3 selections for 30 of 30")]:
        sizes = ("data.max_train=30", "grpo.group_size=null", f"collect.max_prompts={budget}")
        train(*text_task, *sizes, "grpo.epochs=0")
        assert expected in capsys.readouterr().err


def test_the_reduction_reaches_the_gradient(train, stored_task):
    """With two picks in every row the reductions differ only in scale, which Adam hides."""
    settings = (*stored_task, "rce.epochs=0", "grpo.max_steps=1")
    mean, total = (train(*settings, f"grpo.reduction=sequence_{x}") for x in ("mean", "sum"))
    assert total.curve("grad_norm") == pytest.approx([2 * mean.curve("grad_norm")[0]])


def test_a_setting_that_a_skipped_stage_leaves_unused_gets_a_warning(train, stored_task, capsys):
    train(*stored_task, "rce.epochs=0", "rce.lr=1", "grpo.epochs=1", "grpo.max_steps=99")
    warnings = capsys.readouterr().err
    assert "rce.lr has no effect" in warnings
    assert "ends GRPO at step 5, before grpo.max_steps" in warnings

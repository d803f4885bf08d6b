"""What one GRPO step does, seen through real runs."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lever_grpo.strategies.base import TrainStrategy
from lever_grpo.strategies.reference import Reference
from tests.support import planted

pytestmark = pytest.mark.slow

SHORT = ("rce.epochs=1", "rce.lr=1e-3", "grpo.lr=3e-3")
MODES = ["grpo.mode=offline", "grpo.mode=online"]


@pytest.fixture
def gradients():
    recorded = []

    def note(optimizer, *_):
        recorded.append(torch.cat([w.grad.flatten() for w in optimizer.param_groups[0]["params"]]))

    with register_optimizer_step_pre_hook(note):
        yield recorded


@pytest.mark.parametrize(
    "settings",
    [
        "grpo.mode=offline grpo.reduction=token_mean grpo.entropy_coef=0.1",
        "grpo.mode=online grpo.updates_per_rollout=2 grpo.ratio=sequence",
    ],
)
def test_the_gradient_is_the_same_however_a_step_is_split(train, text_task, gradients, settings):
    for size in (1, 3, 999):
        splitting = f"optimizer.micro_batch_size={size}"
        train(*text_task, "rce.epochs=1", "grpo.max_steps=2", *settings.split(), splitting)
    ones, threes, whole = torch.stack(gradients).chunk(3)
    assert (whole.norm(dim=1) > 0.01).all()
    torch.testing.assert_close(ones, whole, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(threes, whole, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_the_first_step_has_ratio_one_and_no_kl_even_after_rce(train, text_task, mode):
    run = train(*text_task, *SHORT, mode, "grpo.max_steps=2", "grpo.updates_per_rollout=2")
    first, second = run.steps("grpo")
    assert run.summary["stages"]["pretrain"]["weights_moved"] > 0
    assert (first["ratio"], first["kl"], first["clipped"]) == (pytest.approx(1, abs=1e-6), 0, 0)
    assert second["ratio"] != pytest.approx(1, abs=1e-5)
    assert second["kl"] > 0


def test_the_old_policy_is_refreshed_each_epoch_and_the_reference_is_not(train, stored_task):
    steps = train(*stored_task, *SHORT, "grpo.epochs=2").steps("grpo")
    opening = next(i for i, step in enumerate(steps) if step["epoch"] == 1)
    assert steps[opening - 1]["ratio"] != pytest.approx(1, abs=1e-4)
    assert steps[opening]["ratio"] == pytest.approx(1, abs=1e-5)
    assert steps[opening]["kl"] > 1e-4


def test_without_kl_no_reference_is_built(train, stored_task, monkeypatch):
    monkeypatch.setattr(TrainStrategy, "frozen_copy", lambda *_: pytest.fail("it was built"))
    assert train(*stored_task, *SHORT, "kl=none", "grpo.max_steps=2").curve("kl") == [None, None]


def test_an_entropy_bonus_raises_entropy(train, stored_task):
    settings = (*stored_task, "rce.epochs=0", "grpo.lr=1e-3")
    plain, bonus = (train(*settings, f"grpo.entropy_coef={c}") for c in (0, 1))
    assert bonus.curve("entropy")[-1] > plain.curve("entropy")[-1] + 0.1


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_sampling_replaces_tied_groups(train, text_task, mode):
    settings = (*text_task, mode, "rce.epochs=0", "reward=hard_only", "grpo.max_steps=2")
    settings += ("collect.methods=[random]",)
    plain, dynamic = train(*settings), train(*settings, "grpo.resample_rounds=3")
    assert sum(dynamic.curve("groups/live")) > sum(plain.curve("groups/live"))
    assert all(0 < count <= 3 * 16 for count in dynamic.curve("groups/replaced"))
    assert dynamic.curve("groups/count") == [16, 16]


def test_unscored_samples_are_counted_and_teach_nothing(train, text_task, tmp_path):
    (tmp_path / "own.py").write_text("def f(e, **_):\n    return 1.0 if e['correct'] else None\n")
    reward = f"reward.name={tmp_path}/own.py:f"
    [step] = train(*text_task, reward, "rce.epochs=0", "grpo.max_steps=1").steps()
    assert 0.2 < step["reward/unscored"] < 0.8
    assert (step["reward/mean"], step["groups/live"], step["loss"]) == (1, 0, 0)
    assert step["grad_norm"] < 1e-7


def test_tasks_have_their_shares_weights_and_metrics(train, text_task, tmp_path):
    rows = [(*row, "a" if i % 4 else "b") for i, row in enumerate(planted.labelled_rows())]
    file = planted.write_csv(tmp_path / "tasks.csv", rows, ("text", "label", "kind"))
    settings = (*text_task, f"data.train={file}", "data.task_column=kind", "+tasks.b.share=3")
    settings += ("rce.epochs=0", "grpo.max_steps=1")
    even = train(*settings)
    double = train(*settings, "+tasks.a.weight=2", "+tasks.b.weight=2")
    assert even.curve("task/a/groups/count") + even.curve("task/b/groups/count") == [4, 12]
    assert double.curve("grad_norm")[0] == pytest.approx(2 * even.curve("grad_norm")[0])
    assert "task/b/accuracy" in even.summary["eval"]["grpo"]


def test_a_step_that_is_not_finite_never_reaches_the_weights(train, stored_task, tmp_path):
    custom = (planted.infinite_slope(tmp_path),)
    run = train(*stored_task, *custom, "rce.epochs=0", "grpo.max_steps=2")
    assert run.curve("grad_norm") == [None, None]
    assert run.last_weights().isfinite().all()


def test_the_reference_runs_once_for_each_rollout(train, chat_task, monkeypatch):
    rows, compute = [], Reference.compute_logprobs

    def counting(reference, examples, rollouts, temperature):
        rows.append(sum(map(len, rollouts)))
        return compute(reference, examples, rollouts, temperature)

    monkeypatch.setattr(Reference, "compute_logprobs", counting)
    sizes = ("grpo.prompts_per_step=2", "optimizer.micro_batch_size=3", "grpo.max_steps=6")
    run = train(*chat_task, *sizes, "grpo.updates_per_rollout=3", "doctor.enabled=false")
    assert sum(rows) == 2 * 2 * 4
    assert [kl > 0 for kl in run.curve("kl")] == [False] + [True] * 5

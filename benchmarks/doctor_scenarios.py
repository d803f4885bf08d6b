"""The healthy runs and the planted faults of the doctor's scorecard.

The task is to name the label of a prompt's first word. `unsure` is a tiny model that prefers a
wrong label and often samples the right one, and `sure` one that nearly always gives the right one.
"""

import json
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.timed import train_in_process
from lever_grpo.episodes.runner import Runner
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.strategies.base import TrainStrategy
from tests.support.models import END_OF_TURN, save_chat
from tests.support.planted import CUES, THINGS, write_lever_plus

REWARDS = Path(__file__).with_name("doctor_rewards.py")
_ANSWERS = ["order", "repair", "post", "ship"]


@dataclass(frozen=True)
class Scenario:
    """One kind of run: its reward functions, other overrides, and any fault in the code."""

    rewards: str
    overrides: str = ""
    expected: str | None = None  # the fault's code, or a warning that is true of a healthy run
    patch: Callable[[], AbstractContextManager[Any]] = nullcontext


def _wrapping(owner: type, name: str, change: Callable[..., Any]) -> Callable[[], Any]:
    """Return a patch that replaces a method by `change(original, self, ...)`."""
    original = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *a, **k: change(original, *a, **k))


def _without_gradient(compute: Any, *arguments: Any) -> Any:
    with torch.no_grad():
        return compute(*arguments)


def _padded(rollouts: Any, *arguments: Any) -> Any:
    def padded(rollout: Any) -> Any:
        actions = (*rollout.actions, END_OF_TURN, END_OF_TURN)
        return replace(rollout, actions=actions, loss_mask=(), log_probs=None)

    return [list(map(padded, group)) for group in rollouts(*arguments)]


def _shared_reference(_: Any, strategy: TrainStrategy, saved: Any = None) -> Any:
    return {k: w.data for k, w in strategy.policy.trainable_state_dict().items()}


_SURE = "model.name={out}/sure/export"
_RIGHT = "model.name={out}/unsure_but_right/export"
_ONE_PROMPT = "grpo.prompts_per_step=1 grpo.max_steps=80 grpo.eval_every=20"
HEALTHY = {
    "plain": Scenario("right"),
    "sparse": Scenario("sparse", expected="dead_groups"),
    "nearly solved": Scenario("right", f"{_SURE} grpo.lr=3e-4"),
    "noisy": Scenario("noisy"),
    "slow": Scenario("right", "grpo.lr=5e-4"),
    "one prompt a step": Scenario("right", _ONE_PROMPT),
    "wrong labels": Scenario("mislabelled"),
    "plateau": Scenario("half_solvable", expected="dead_groups"),
    "graded reward": Scenario("graded"),
    "flaky reward": Scenario("flaky"),
    "long warm-up": Scenario("right", "lr.warmup_steps=30 grpo.eval_every=5"),
    "eight validation rows": Scenario("noisy", "data.max_val=8"),
    "two tasks": Scenario("right", "data.task_column=kind grpo.prompts_per_step=2"),
    # The kinds from here on were written after the doctor's thresholds were fixed.
    "rewards of -100 and 100": Scenario("signed"),
    "groups of two": Scenario("right", "grpo.group_size=2"),
    "hot sampling": Scenario("right", "sampling.temperature=1.5"),
    "four updates a rollout": Scenario("right", "grpo.updates_per_rollout=4 grpo.lr=1e-3"),
    "length penalty": Scenario("right wordy", "reward.weights=[1,-0.2]"),
    "no KL term": Scenario("right", "kl=none advantage=centered"),
    "selector": Scenario(""),
    "small entropy bonus": Scenario("right", f"{_SURE} grpo.entropy_coef=0.01 grpo.lr=3e-4"),
    "SFT first": Scenario("right", "sft.max_steps=5 sft.lr=1e-3 data.target_column=answer"),
}
FAULTS = {
    "no reward ever": Scenario("zero", "grpo.prompts_per_step=32 grpo.group_size=2", "dead_groups"),
    "constant reward": Scenario("one", "", "dead_groups"),
    "reward goes down": Scenario("down", "", "reward_failures"),
    "wrong answer pays": Scenario(
        "flattered right",
        f"{_RIGHT} reward.weights=[1,0]",
        "reward_hacking",
    ),
    "length pays": Scenario("wordy", "sampling.temperature=2 grpo.lr=1e-2", "reward_hacking"),
    "rising learning rate": Scenario("right", f"{_SURE} grpo.lr=1 lr.warmup_steps=100", "collapse"),
    "held-out rows disagree": Scenario("by_split", "", "overfitting"),
    "tiny learning rate": Scenario("right", "grpo.lr=1e-7 grpo.max_steps=20", "policy_static"),
    "updates round away": Scenario("right", "grpo.lr=1e-13", "weights_unchanged"),
    "huge KL weight": Scenario("right", "kl.beta=100 grpo.max_steps=5", "kl_dominates"),
    "limit too low": Scenario("right", "sampling.max_new_tokens=1 grpo.max_steps=5", "truncated"),
    "no exploration": Scenario(
        "right", "sampling.top_p=0.01 grpo.max_steps=12", "entropy_collapse"
    ),
    "a gradient that is not finite": Scenario(
        "right", f"loss.name={REWARDS}:infinite_slope", "diverged"
    ),
    "test rows in training": Scenario(
        "right", "data.train=[{out}/train.json,{out}/test.json] grpo.max_steps=1", "data_leak"
    ),
    "detached log-probs": Scenario(
        "right", "", "no_gradient", _wrapping(LanguagePolicy, "compute_logprobs", _without_gradient)
    ),
    "temperature on one side": Scenario(
        "right",
        "sampling.temperature=0.7",
        "logprob_mismatch",
        _wrapping(LanguagePolicy, "compute_logprobs", lambda compute, *a: compute(*a[:-1], 1.0)),
    ),
    "padding in the loss": Scenario(
        "right", "", "boundary_leak", _wrapping(Runner, "rollouts", _padded)
    ),
    "reference that moves": Scenario(
        "right",
        "",
        "reference_mismatch",
        _wrapping(TrainStrategy, "frozen_copy", _shared_reference),
    ),
    # The kinds from here on were written after the doctor's thresholds were fixed.
    "reward reads only the row": Scenario("by_level", "", "dead_groups"),
    "reward upside down": Scenario(
        "wrong right",
        f"{_RIGHT} reward.weights=[1,0]",
        "reward_hacking",
    ),
    "advantages upside down": Scenario(
        "right",
        f"{_RIGHT} advantage=centered advantage.name={REWARDS}:negated",
        "collapse",
    ),
    "labels spoil halfway": Scenario("spoiling", "grpo.max_steps=80", "collapse"),
    "reward turns NaN": Scenario("turning_nan", "", "reward_failures"),
    # The kinds from here on were written together with their checks.
    "huge entropy bonus": Scenario("right", f"{_SURE} grpo.entropy_coef=1", "entropy_rising"),
    "targets without a thought": Scenario(
        "right thoughtful",
        "sft.max_steps=5 sft.lr=1e-3 data.target_column=answer grpo.max_steps=2",
        "targets_unrewarded",
    ),
    "a term outweighs the answer": Scenario(
        "right wrong", "reward.weights=[1,2] grpo.lr=1e-4 grpo.max_steps=15", "reward_misordered"
    ),
    "frozen backbone": Scenario("", "selector.freeze_backbone=true", "frozen_backbone"),
}


def common_overrides(out: Path, rewards: str) -> list[str]:
    """Return the overrides of a plain run that these reward functions pay, or of a selector's."""
    if not rewards:
        stored = f"data.rollouts={out}/rollouts.json data.embeddings={out}/embeddings.pt"
        training = "selector.width=32 rce.epochs=0 grpo.epochs=15 grpo.lr=3e-3"
        return f"{stored} {training} logger=none".split()
    functions = ",".join(f"{REWARDS}:{name}" for name in rewards.split())
    return f"""
        experiment=custom logger=none model.name={out}/unsure/export lora.r=0
        data.train={out}/train.json data.val={out}/val.json data.test={out}/test.json
        reward.functions=[{functions}] sampling.max_new_tokens=6
        grpo.lr=2e-3 grpo.max_steps=40 grpo.eval_every=10
    """.split()


def prepare(out: Path) -> None:
    """Write the rows, and teach the starting models by SFT, unless `out` has them."""
    if (out / "sure" / "export").exists():
        return
    out.mkdir(parents=True, exist_ok=True)
    write_lever_plus(out)
    model, rng = save_chat(out / "random", num_hidden_layers=1), random.Random(0)
    texts = [f"{cue} {first} {second}" for cue in CUES for first in THINGS for second in THINGS]
    texts = rng.sample(texts, 1100)
    rows = [
        {"prompt": [{"role": "user", "content": text}], "answer": CUES[text.split()[0]]}
        | {"level": i % 20, "kind": "ab"[i % 2]}
        for i, text in enumerate(texts)
    ]
    for split, part in {"val": rows[:60], "test": rows[60:100], "train": rows[100:]}.items():
        (out / f"{split}.json").write_text(json.dumps([row | {"split": split} for row in part]))

    def teach(name: str, shift: int, share: float) -> None:
        """Teach a model to give the label `shift` places on for this share, and else any."""
        preferred = (_ANSWERS[(_ANSWERS.index(row["answer"]) + shift) % 3] for row in rows)
        replies = [label if rng.random() < share else rng.choice(_ANSWERS) for label in preferred]
        taught = [row | {"completion": reply} for row, reply in zip(rows, replies, strict=True)]
        (out / f"{name}.json").write_text(json.dumps(taught[100:]))
        sft = f"model.name={model} data.train={out}/{name}.json grpo.max_steps=0 sft.lr=5e-3"
        sft += " sft.max_steps=200 sft.prompts_per_step=32 checkpoint.metric=last"
        common = [x for x in common_overrides(out, "right") if not x.startswith("grpo.")]
        train_in_process(out / name, [*common, *sft.split()])

    teach("unsure", 1, 0.3)
    teach("unsure_but_right", 0, 0.3)
    teach("sure", 0, 0.97)

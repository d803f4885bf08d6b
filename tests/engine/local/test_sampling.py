import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from lever_grpo.models import tuning
from tests.support.language import Actor, fix_logits, prompts_of
from tests.support.models import END_OF_TEXT, END_OF_TURN

A, B, C = 70, 71, 72


@pytest.fixture(params=["shared", "sdpa"])
def make(request, chat_model):
    return partial(Actor, chat_model, f"execution.attention={request.param}")


def draw(actor, count=1):
    return actor.sample(prompts_of(actor)[:1], count, seeds=[0])[0]


def shares(rollouts):
    counts = Counter(token for rollout in rollouts for token in rollout.actions)
    return {token: count / counts.total() for token, count in counts.items()}


def test_all_log_probs_use_the_temperature(make):
    actor = fix_logits(make("sampling.temperature=0.5"), {A: 0, B: math.log(2)})
    actor.freeze_reference()
    rollouts = draw(actor, 200)
    output = actor.compute_logprobs(prompts_of(actor)[:1], [rollouts[:1]])
    expected = [math.log(0.8 if token == B else 0.2) for token in rollouts[0].actions]
    assert shares(rollouts) == pytest.approx({A: 0.2, B: 0.8}, abs=0.03)
    assert rollouts[0].log_probs == pytest.approx(expected, abs=1e-5)
    assert output.log_probs[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert not output.kl.any()


def test_under_top_p_the_log_probs_are_those_that_tokens_were_drawn_with(make):
    logits = {A: math.log(0.15), B: math.log(0.6), C: math.log(0.25)}
    rollouts = draw(fix_logits(make("sampling.top_p=0.7"), logits), 200)
    assert shares(rollouts) == pytest.approx({B: 0.6 / 0.85, C: 0.25 / 0.85}, abs=0.03)
    own = [logits[token] for token in rollouts[0].actions]
    assert rollouts[0].log_probs == pytest.approx([x - math.log(0.85) for x in own], abs=1e-5)
    assert rollouts[0].policy_log_probs == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("stride", [1, 3])
def test_either_end_id_ends_a_row_and_is_in_its_mask_though_one_is_the_pad(
    make, stride, monkeypatch
):
    monkeypatch.setattr(tuning, "CPU", replace(tuning.CPU, steps_between_checks=stride))
    actor = fix_logits(make(), {A: 2, END_OF_TEXT: 0, END_OF_TURN: 0})
    prompts = prompts_of(actor)
    groups = actor.sample(prompts, 8, seeds=range(4))
    rollouts = [rollout for group in groups for rollout in group]
    assert {rollout.actions[-1] for rollout in rollouts} == {A, END_OF_TEXT, END_OF_TURN}
    for rollout in rollouts:
        assert set(rollout.actions[:-1]) <= {A}
        assert rollout.truncated == (rollout.actions == (A,) * 8)
    output = actor.compute_logprobs(prompts, groups)
    assert output.loss_mask.sum(1).tolist() == [len(rollout.actions) for rollout in rollouts]
    assert (output.log_probs < 0).equal(output.loss_mask)


def test_min_new_tokens_holds_back_every_end_id(make):
    actor = fix_logits(make("sampling.min_new_tokens=3"), {A: 0, END_OF_TEXT: 30, END_OF_TURN: 30})
    assert {rollout.actions[:-1] for rollout in draw(actor, 8)} == {(A, A, A)}


@pytest.mark.parametrize(
    ("penalty", "expected"), [("presence", "xyxxxxxx"), ("frequency", "xyxyxyxy")]
)
def test_penalties_see_the_completion_alone(make, penalty, expected):
    actor = make(f"sampling.{penalty}_penalty=1")
    x, y = actor.renderer.tokenizer.convert_tokens_to_ids(["x", "y"])
    [prompt] = prompts_of(fix_logits(actor, {x: 0.5, y: 0}), ["x"])
    assert x in prompt.tokens
    assert actor.renderer.decode_completion(actor.greedy([prompt])[0].actions) == expected


def test_a_stop_string_ends_a_row_even_across_tokens(make):
    actor = make("sampling.stop=[xy]")
    x, y = actor.renderer.tokenizer.convert_tokens_to_ids(["x", "y"])
    rollouts = draw(fix_logits(actor, {x: 0, y: 0}), 32)
    for rollout in rollouts:
        text = actor.renderer.decode_completion(rollout.actions)
        assert "xy" not in text[:-1]
        assert rollout.truncated != text.endswith("xy")
    assert min(len(rollout.actions) for rollout in rollouts) == 2


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_a_checkpoints_own_generation_settings_change_nothing(chat_model, tmp_path, attention):
    file = shutil.copytree(chat_model, tmp_path / "model") / "generation_config.json"
    overrides = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [A]}
    file.write_text(json.dumps(json.loads(file.read_text()) | overrides))
    rollouts = [
        draw(fix_logits(Actor(model, f"execution.attention={attention}"), {A: 1, B: 2}), 8)
        for model in (chat_model, file.parent)
    ]
    assert rollouts[0] == rollouts[1]


def test_a_rows_samples_do_not_depend_on_its_batch(make):
    actor, small = make(), make("sampling.batch_size=1")
    prompts = prompts_of(actor)
    assert actor.sample(prompts, 3, seeds=range(4)) == small.sample(prompts, 3, seeds=range(4))
    assert actor.greedy(prompts) == small.greedy(prompts)

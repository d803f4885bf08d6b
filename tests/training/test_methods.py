"""The papers' recipes, and the settings that they are made of."""

from statistics import fmean

import pytest
import torch
import transformers

from lever_grpo import UserError
from lever_grpo.config.parse import refuse_unused
from lever_grpo.engine.local.draw import Choices, Draw
from lever_grpo.episodes.rewards.reward_model import RewardModel
from tests.support.commands import composed, read_lines
from tests.support.language import Actor

METHODS = ("grpo", "dr_grpo", "dapo", "gspo", "cispo")
IN_FULL = ("lora.r=0", "grpo.lr=3e-3", "grpo.group_size=8", "grpo.eval_every=40")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [*(f"method={name}" for name in METHODS), "loss=sapo", "advantage=batch_zscore"]
)
def test_each_recipe_learns(train, chat_task, chat_files, recipe):
    steps = ("grpo.max_steps=80", "grpo.updates_per_rollout=2", *IN_FULL)
    # At one length, a length penalty leaves the planted reward as the only thing to learn.
    reward = (f"reward.functions=[{chat_files}/own.py:even]", "sampling.min_new_tokens=8")
    run = train(*chat_task, *reward, *steps, recipe)
    shares = run.curve("reward/terms/even")
    assert fmean(shares[-10:]) > fmean(shares[:10]) + 0.15


def test_a_method_replaces_the_experiments_choices_and_yields_to_the_command_line():
    config = composed("experiment=math", "method=grpo")
    assert (config.kl.name, config.kl.beta, config.grpo.reduction) == (
        "fixed",
        0.04,
        "sequence_mean",
    )
    config = composed("method=gspo", "experiment=math", "clip=none", "grpo.ratio=token")
    assert (config.method, config.clip.name, config.grpo.ratio) == ("gspo", "none", "token")
    with pytest.raises(UserError, match="its own bounds"):
        refuse_unused(composed("loss=cispo"), ["clip.high"])


@pytest.mark.slow
def test_the_overlong_penalty_is_in_the_training_reward_alone(train, chat_task):
    run = train(*chat_task, "grpo.overlong_share=0.5", "sampling.stop=[a,e,o,i,t,s]")
    samples = [x for group in read_lines(run.path / "completions.jsonl") for x in group["samples"]]
    assert len({sample["length"] for sample in samples}) > 2
    for sample in samples:
        penalty = min((4 - sample["length"]) / 4, 0)
        assert sample["reward"] == pytest.approx(sample["terms"]["letters"] + penalty)
    scores = run.summary["eval"]["grpo"]
    assert scores["reward"] == scores["terms/letters"]


@pytest.mark.slow
def test_the_bias_correction_changes_the_kls_gradient_and_not_its_value(train, chat_task):
    plain, corrected = (
        train(*chat_task, "kl.beta=1", f"grpo.kl_bias_correction={flag}") for flag in (False, True)
    )
    assert corrected.curve("kl")[1] == pytest.approx(plain.curve("kl")[1], rel=1e-4)
    assert corrected.curve("grad_norm")[1] != pytest.approx(plain.curve("grad_norm")[1], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [("top_k=3", 3), ("min_p=0.5", 2), ("top_k=3 top_p=0.75", 2), ("top_k=99", 5)],
)
def test_only_the_likeliest_tokens_are_sampled_and_in_proportion(chat_model, settings, kept):
    overrides = [f"sampling.{setting}" for setting in settings.split()]
    decoding = composed("experiment=custom", *overrides).sampling
    probabilities, rows = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]), 1000
    uniforms = ((torch.arange(rows) + 0.5) / rows)[:, None]
    ones = torch.ones(rows, 1, dtype=torch.long)
    choices = Choices(ones.float(), uniforms, -ones, ones, ones[:, :0])
    draw = Draw(decoding, Actor(chat_model).renderer, "cpu", looks_at_values=True)
    tokens = draw(probabilities.log().expand(rows, -1), choices).tokens[:, 0]
    expected = probabilities[:kept] / probabilities[:kept].sum()
    torch.testing.assert_close(tokens.bincount() / rows, expected, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def reward_model(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "scorer"
    torch.manual_seed(0)
    model_class = transformers.AutoModelForSequenceClassification
    model_class.from_pretrained(chat_model, num_labels=1, pad_token_id=0).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(chat_model).save_pretrained(folder)
    return folder


def test_a_reward_model_scores_a_padded_batch_as_it_does_each_conversation(reward_model):
    scorer = RewardModel.load(str(reward_model), torch.device("cpu"), False)
    prompt = [{"role": "user", "content": "hello"}]
    replies = [[{"role": "assistant", "content": text}] for text in ("a", "a longer reply", "")]
    alone = [
        scorer.model(**scorer.tokenizer.apply_chat_template(prompt + reply, return_tensors="pt"))
        for reply in replies
    ]
    expected = [output.logits.item() for output in alone]
    assert scorer([prompt] * 3, replies) == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == 3


def test_a_model_without_a_head_is_no_reward_model(chat_model):
    with pytest.raises(UserError, match=r"lack score\.weight"):
        RewardModel.load(str(chat_model), torch.device("cpu"), False)


@pytest.mark.slow
def test_a_policy_learns_from_a_reward_model(train, chat_task, reward_model):
    run = train(*chat_task, f"reward.functions=[hf:{reward_model}]", "grpo.max_steps=40", *IN_FULL)
    rewards = run.curve("reward/terms/scorer")
    assert fmean(rewards[-10:]) > fmean(rewards[:10]) + fmean(run.curve("reward/std")[:10]) / 2

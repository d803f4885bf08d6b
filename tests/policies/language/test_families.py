"""Today's model families: what LoRA reaches, which path each takes, and their log-probs."""

import functools
import json
import re

import peft
import pytest
import torch
import transformers

from lever_grpo.errors import UserError
from lever_grpo.models.loading import make_trainable
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from tests.support import models
from tests.support.commands import composed
from tests.support.language import Actor, gradient, perturbed, prompts_of

PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj"}
LISTED = "lora.targets=[q_proj,k_proj,v_proj,o_proj]"
LINEAR_ATTENTION = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
MIXERS = {
    "Qwen3_5Text": PROJECTIONS | LINEAR_ATTENTION,
    "Qwen3_5": PROJECTIONS | LINEAR_ATTENTION,
    "Phi3": {"qkv_proj", "o_proj"},
    "GPT2": {"c_attn", "c_proj"},
}
LONG = ("sampling.min_new_tokens=14", "sampling.max_new_tokens=14")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that returns the folder of a family's tiny model."""
    return functools.cache(lambda name: models.save_family(tmp_path_factory.mktemp(name), name))


def trainable(folder, *overrides, adapter=None):
    """Load a model for training, without the checks that choose its path."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return make_trainable(model, composed("experiment=custom", *overrides), adapter, False)


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def adapted_modules(model):
    return {name.split(".lora_")[0] for name, _ in model.named_parameters() if ".lora_" in name}


def check_log_probs(actor):
    """Check sampler and trainer against unpadded rows. Return the rollouts and the gradient."""
    prompts = prompts_of(actor)
    assert len({len(prompt.tokens) for prompt in prompts}) > 2
    assert min(len(prompt.tokens) for prompt in prompts) > 2 * models.WINDOW
    groups = actor.sample(prompts, 2, seeds=range(4))
    expected, sampled = [], []
    for prompt, group in zip(prompts, groups, strict=True):
        for rollout in group:
            assert len(rollout.actions) > 2 * models.WINDOW
            ids = torch.tensor(prompt.tokens + rollout.actions)
            log_probs = actor.model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
            expected += log_probs[range(len(ids) - 1), ids[1:]][len(prompt.tokens) - 1 :].tolist()
            sampled += rollout.policy_log_probs
    output = actor.compute_logprobs(prompts, groups)
    assert sampled == pytest.approx(expected, abs=1e-4)
    assert output.log_probs[output.loss_mask].tolist() == pytest.approx(expected, abs=1e-4)
    return groups, gradient(actor, output)


@pytest.mark.parametrize("family", models.ALL_FAMILIES)
def test_the_default_targets_give_every_layers_token_mixer_a_gradient(saved, family, capsys):
    actor = perturbed(Actor(saved(family)))
    adapted = adapted_modules(actor.model)
    assert {name.rpartition(".")[2] for name in adapted} == MIXERS.get(family, PROJECTIONS)
    assert {re.search(r"\.(\d+)\.\w*attn\.", name)[1] for name in adapted} == {"0", "1"}
    prompts = prompts_of(actor)
    actor.compute_logprobs(prompts, actor.sample(prompts, 1, range(4))).log_probs.sum().backward()
    assert all(weight.grad.any() for weight in actor.policy.trainable_parameters())
    assert "lora.targets" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "targets", "peft_targets"),
    [
        ("Llama", "attention", sorted(PROJECTIONS)),
        ("Qwen2", "attention", sorted(PROJECTIONS)),
        ("Qwen2", "all-linear", "all-linear"),
        ("Qwen2", "[v_proj,down_proj]", ["v_proj", "down_proj"]),
    ],
)
def test_a_dense_model_gets_the_adapter_that_peft_gives(saved, family, targets, peft_targets):
    model = trainable(saved(family), f"lora.targets={targets}", "seed=3")
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(family))
    torch.manual_seed(3)
    expected = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=peft_targets))
    assert [*trained_weights(model)] == [*trained_weights(expected)]
    torch.testing.assert_close(trained_weights(model), trained_weights(expected), atol=0, rtol=0)


def test_the_exported_targets_are_the_usual_names(saved, tmp_path):
    Actor(saved("Llama")).policy.export(tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    assert settings["target_modules"] == sorted(PROJECTIONS)


def test_a_list_that_misses_layers_gets_a_warning(saved, capsys):
    trainable(saved("Llama"), LISTED)
    assert "lora.targets" not in capsys.readouterr().err
    assert len(adapted_modules(trainable(saved("Qwen3_5Text"), LISTED))) == 4
    assert "leaves 1 of the model's 2 layers" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["q_proj", "mlp.qkv_proj"])
def test_a_name_that_the_model_lacks_is_refused(saved, target):
    with pytest.raises(UserError, match=f"has no {target}. Use attention, .*qkv_proj"):
        trainable(saved("Phi3"), f"lora.targets=[{target},o_proj]")


def test_a_mamba_mixer_is_adapted_only_where_it_calls_its_layer(tmp_path):
    adapted = adapted_modules(trainable(models.save_causal(tmp_path, "Mamba")))
    assert [name.rpartition(".")[2] for name in adapted] == ["in_proj"] * 2


@pytest.mark.parametrize(("family", "dense"), [("Qwen2Moe", 0), ("Qwen3Moe", 3), ("GptOss", 0)])
def test_all_linear_leaves_routers_and_experts_alone(saved, family, dense, tmp_path):
    model = trainable(saved(family), "lora.targets=all-linear")
    adapted = adapted_modules(model)
    assert len(adapted) == 8 + dense
    assert all(re.search(r"(self_attn|0\.mlp)\.\w+_proj$", name) for name in adapted)
    model.save_pretrained(tmp_path)
    assert adapted_modules(trainable(saved(family), adapter=tmp_path)) == adapted


@pytest.mark.parametrize("setting", ["seed=0", LISTED, "lora.targets=all-linear", "lora.r=0"])
def test_a_tower_that_text_never_reaches_is_not_trained(saved, setting):
    model = trainable(saved("Gemma3"), setting)
    assert any("vision_tower" in name for name, _ in model.named_parameters())
    assert all("language_model" in name for name in adapted_modules(model))
    model(input_ids=torch.tensor([[7, 8, 9]])).logits.sum().backward()
    assert all(weight.grad is not None for weight in trained_weights(model).values())
    text_only = trainable(saved("Gemma3Text"), setting)
    assert len(trained_weights(model)) == len(trained_weights(text_only))


@pytest.mark.parametrize("family", ["Mistral", "Gemma3Text", "Gemma3", "Phi3", "Qwen3Moe", "GPT2"])
def test_the_fast_path_gives_the_models_log_probs_and_the_plain_gradient(saved, family):
    fast, plain = (
        perturbed(Actor(saved(family), *LONG, f"execution.attention={attention}"))
        for attention in ("shared", "eager")
    )
    assert isinstance(fast.backend, PackedBackend)
    (fast_groups, fast_gradient), (groups, expected) = map(check_log_probs, (fast, plain))
    assert fast_groups == groups
    assert (fast_gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("Qwen3_5Text", "shared"),
        ("Qwen3_5Text", "sdpa"),
        ("Qwen3_5Text", "eager"),
        ("Qwen3_5", "shared"),
        ("Gemma4Text", "sdpa"),
        ("GptOss", "shared"),
        ("GptOss", "eager"),
    ],
)
def test_hybrids_and_attention_sinks_give_the_models_log_probs(saved, family, attention):
    actor = perturbed(Actor(saved(family), *LONG, f"execution.attention={attention}"))
    assert isinstance(actor.backend, HFBackend)
    check_log_probs(actor)


def test_gpt_oss_refuses_sdpa_which_has_no_sinks(saved):
    with pytest.raises(UserError, match="does not support"):
        Actor(saved("GptOss"), "execution.attention=sdpa")


@pytest.mark.slow
def test_a_hybrid_learns(saved, train, chat_task):
    settings = ("grpo.max_steps=30", "grpo.group_size=16", "sampling.max_new_tokens=3", "kl=none")
    run = train(*chat_task, f"model.name={saved('Qwen3_5Text')}", *settings)
    rewards = run.curve("reward/mean")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert max(step.get("logprob_gap", 0) for step in run.steps()) < 1e-4

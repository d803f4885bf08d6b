"""A 4-bit base: what is quantised, what it computes, and runs that train on it."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import lever_grpo
from lever_grpo.errors import UserError
from lever_grpo.models.layers import is_linear, projections
from lever_grpo.models.quantization import NF4_BYTES_PER_WEIGHT, is_quantized
from lever_grpo.policies.language.packed_backend import PackedBackend
from tests.support import models, vision
from tests.support.claim_checks import ROOT
from tests.support.commands import Run, command, read_lines, refusal
from tests.support.language import Actor, gradient, perturbed, prompts_of

NF4 = "model.quantization=nf4"
RUN = (NF4, "sft.max_steps=2", "checkpoint.metric=last")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A bfloat16 checkpoint with biases, whose layers are large enough for oneDNN."""
    sizes = {"hidden_size": 192, "intermediate_size": 384, "initializer_range": 0.1}
    folder = tmp_path_factory.mktemp("wide")
    return models.save_chat(folder, "Qwen2", dtype="bfloat16", **sizes)


@pytest.fixture(scope="module")
def trained(train, chat_task):
    return train(*chat_task, *RUN, "grpo.max_steps=4")


def quantized_layers(actor):
    modules = actor.model.get_base_model().named_modules()
    return {name.removesuffix(".base_layer"): m for name, m in modules if is_quantized(m)}


def dense_twin(actor, folder, device):
    """Return an unquantised actor that holds the actor's dequantised weights and its adapter."""
    twin = Actor(folder, "model.dtype=float32", "execution.attention=eager", device=device)
    for name, layer in quantized_layers(actor).items():
        twin.model.get_base_model().get_submodule(name).weight.data.copy_(layer.dense_weight())
    twin.strategy.load_state_dict(actor.strategy.state_dict())
    return twin


def sampled_log_probs(groups):
    return [value for group in groups for rollout in group for value in rollout.log_probs]


@pytest.mark.parametrize("device", DEVICES)
def test_the_projections_take_four_bits_and_stay_close(wide_model, device):
    actor = Actor(wide_model, NF4, "model.dtype=float32", device=device)
    original = transformers.AutoModelForCausalLM.from_pretrained(wide_model, dtype=torch.float32)
    layers = quantized_layers(actor)
    assert len(layers) == 2 * 7
    assert layers.keys() == projections(original).keys()
    for name, layer in layers.items():
        weight, state = original.get_submodule(name).weight, layer.weight.quant_state
        assert 0.07 < (layer.dense_weight().cpu() - weight).norm() / weight.norm() < 0.11
        assert (state.quant_type, state.dtype) == ("nf4", torch.float32)
        stored = layer.weight.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
        assert stored == pytest.approx(NF4_BYTES_PER_WEIGHT * weight.numel(), abs=4)
    assert actor.model.get_output_embeddings().weight.cpu().equal(original.lm_head.weight)
    assert actor.model.get_input_embeddings().weight.dtype == torch.float32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_log_probs_and_gradient_are_the_dequantised_models(wide_model, attention, device):
    settings = (NF4, "model.dtype=float32", f"execution.attention={attention}")
    actor = perturbed(Actor(wide_model, *settings, device=device), 0.02)
    assert isinstance(actor.backend, PackedBackend) == (attention == "shared")
    twin, prompts = dense_twin(actor, wide_model, device), prompts_of(actor)
    groups = actor.sample(prompts, 2, seeds=range(4))
    output, expected = (each.compute_logprobs(prompts, groups) for each in (actor, twin))
    torch.testing.assert_close(output.log_probs, expected.log_probs, atol=1e-4, rtol=0)
    expected_values = expected.log_probs[expected.loss_mask].tolist()
    assert sampled_log_probs(groups) == pytest.approx(expected_values, abs=1e-4)
    expected_gradient = gradient(twin, expected)
    assert (gradient(actor, output) - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("rows", [1, 16, 200])
def test_a_layer_multiplies_by_its_dense_weight_and_keeps_no_copy(wide_model, rows):
    layer = quantized_layers(Actor(wide_model, NF4))["model.layers.0.mlp.up_proj"]
    inputs, saved = torch.randn(1, rows, 192, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        outputs = layer(inputs)
    assert not saved
    expected = F.linear(inputs, layer.dense_weight())
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(y.mul_(2).square().sum(), inputs) for y in (outputs, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sampling_and_lightnings_moves_change_no_weight(wide_model, dtype, device):
    actor = perturbed(Actor(wide_model, NF4, f"model.dtype={dtype}", device=device), 0.02)
    layers, prompts = quantized_layers(actor).values(), prompts_of(actor)
    before = [(layer.weight.data.clone(), layer.dense_weight()) for layer in layers]
    assert {dense.dtype for _, dense in before} == {getattr(torch, dtype)}
    groups = actor.sample(prompts, 2, seeds=range(4))
    actor.policy.to(torch.device(device)).cpu().to(torch.device(device))
    after = [(layer.weight.data, layer.dense_weight()) for layer in layers]
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert sampled_log_probs(actor.sample(prompts, 2, seeds=range(4))) == sampled_log_probs(groups)
    assert gradient(actor, actor.compute_logprobs(prompts, groups)).dtype == torch.float32


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen2Moe", "Gemma3", "Phi3", "GptOss", "GPT2"])
def test_a_family_quantises_its_projections_alone(tmp_path, family, capsys):
    actor = perturbed(Actor(models.save_family(tmp_path, family), NF4))
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    layers, prompts = quantized_layers(actor), prompts_of(actor)
    assert layers.keys() == projections(original).keys()
    assert not any("vision" in name or "router" in name or name.endswith("gate") for name in layers)
    for name, layer in layers.items():
        weight = original.get_submodule(name).weight
        weight = weight.T if family == "GPT2" else weight
        assert (layer.dense_weight() - weight).norm() < 0.12 * weight.norm()
    groups = actor.sample(prompts, 2, seeds=range(4))
    output = actor.compute_logprobs(prompts, groups)
    computed = output.log_probs[output.loss_mask].tolist()
    assert sampled_log_probs(groups) == pytest.approx(computed, abs=1e-4)
    has_experts = family in ("Qwen2Moe", "GptOss")
    assert ("can't quantise this model's experts" in capsys.readouterr().err) == has_experts


@pytest.mark.parametrize("model", ["qwen_vl", "smol_vlm"])
def test_tower_and_connector_stay_unquantised_and_train(request, model, tmp_path):
    actor = perturbed(Actor(request.getfixturevalue(model), NF4, "tune_mm_vision=true"))
    assert isinstance(actor.backend, PackedBackend)
    layers = quantized_layers(actor)
    assert len(layers) == 2 * 7
    assert all("language_model" in name or "text_model" in name for name in layers)
    linear = [module for module in actor.model.modules() if is_linear(module)]
    assert sum(module.weight.dtype == torch.uint8 for module in linear) == len(layers)
    prompts = [vision.prompt_of(actor, image=vision.write_image(tmp_path / "a.png"))]
    actor.compute_logprobs(prompts, actor.sample(prompts, 2, [0])).log_probs.sum().backward()
    assert all(weight.grad.any() for weight in actor.policy.trainable_parameters())


@pytest.mark.slow
def test_grpo_raises_the_reward(train, chat_task):
    settings = ("grpo.max_steps=30", "grpo.group_size=16", "sampling.max_new_tokens=3", "kl=none")
    run = train(*chat_task, NF4, *settings, "lora.targets=all-linear")
    rewards = run.curve("reward/mean")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert max(step.get("logprob_gap", 0) for step in run.steps()) < 1e-4


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(train, chat_task, trained):
    resumed = train(*chat_task, *RUN, "grpo.max_steps=2")
    command("train", f"resume={resumed.path}", "grpo.max_steps=4")
    assert resumed.untimed_steps() == trained.untimed_steps()
    assert resumed.last_weights().equal(trained.last_weights())


@pytest.mark.slow
def test_evaluate_predict_and_load_give_the_trained_policy(trained, tmp_path):
    rows = [row["details"] for row in read_lines(trained.path / "predictions" / "grpo.test.jsonl")]
    prompts = [[{"role": "user", "content": row["input"]}] for row in rows]
    outputs = [row["output"] for row in rows]
    assert lever_grpo.load(trained.path).generate(prompts) == outputs
    (tmp_path / "new.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    predictions = []
    for quantization in ("nf4", "null"):
        output = tmp_path / f"{quantization}.jsonl"
        files = (f"run={trained.path}", f"input={tmp_path}/new.json", f"output={output}")
        command("predict", *files, f"model.quantization={quantization}")
        predictions.append([row["completion"] for row in read_lines(output)])
    assert predictions[0] == outputs != predictions[1]
    command("evaluate", f"run={trained.path}", f"hydra.run.dir={tmp_path}")
    assert Run(tmp_path).summary["eval"]["grpo"] == trained.summary["eval"]["grpo"]


@pytest.mark.slow
def test_the_export_is_a_plain_adapter_for_the_unquantised_base(trained, chat_model):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(trained.path / "export")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    adapter = {name: weight.data for name, weight in model.named_parameters() if "lora_" in name}
    assert all(weight.any() for weight in adapter.values())
    expected = Actor(chat_model, NF4, start=trained.path).strategy.state_dict()
    torch.testing.assert_close(adapter, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_a_merge_takes_the_base_as_the_run_held_it(trained, tmp_path):
    command("export", f"run={trained.path}", "merge=true", f"output={tmp_path}")
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(9)[None]
    expected = lever_grpo.load(trained.path).model(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-3, rtol=0)


def test_a_checkpoint_in_mxfp4_is_dequantised_and_has_a_gradient(tmp_path):
    models.save_chat(tmp_path, "GptOss", **models.FAMILIES["GptOss"] | {"intermediate_size": 32})
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # two ones
        weights[f"{name}_scales"] = torch.full(shape, 127 - 4, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    actor = Actor(tmp_path)
    experts = next(x for name, x in actor.model.named_parameters() if name.endswith("down_proj"))
    assert experts.unique().tolist() == [2**-4]
    prompts = prompts_of(actor)
    output = actor.compute_logprobs(prompts, actor.sample(prompts, 1, range(4)))
    assert gradient(actor, output).norm() > 0


@pytest.mark.slow
def test_two_ranks_under_ddp_train_as_one(chat_task, trained, pair, tmp_path):
    settings = (*chat_task, *RUN, "grpo.max_steps=4", "logger=none")
    ranks = ("trainer=ddp", "trainer.accelerator=cpu")
    status, output = pair.run("train", *settings, *ranks, f"hydra.run.dir={tmp_path}")
    assert status == 0, output
    for key in ("reward/mean", "grad_norm"):
        assert Run(tmp_path).curve(key) == pytest.approx(trained.curve(key), rel=5e-3)


@pytest.mark.parametrize("setting", ["lora.r=0", "trainer=fsdp", "trainer=deepspeed"])
def test_what_it_cannot_combine_with_is_refused_by_name(chat_task, setting):
    message = refusal("train", *chat_task, NF4, setting)
    assert NF4 in message
    assert setting in message


def test_a_quantised_checkpoint_is_refused(tmp_path):
    settings = json.loads((models.save_chat(tmp_path) / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="is quantised already"):
        Actor(tmp_path, NF4)


def test_without_bitsandbytes_the_extra_is_named(chat_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"needs bitsandbytes.*\[quantization\]"):
        Actor(chat_model, NF4)


@pytest.mark.slow
def test_a_lora_run_imports_bitsandbytes_without_fetching_a_kernel(chat_model):
    script = f"""
import sys, kernels
kernels.get_kernel = lambda *_, **__: sys.exit("a kernel was fetched")
from tests.support.language import Actor
Actor("{chat_model}")
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""
    pytest.importorskip("kernels")
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert b"gemm_4bit" not in process.stderr

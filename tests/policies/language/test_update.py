"""FlashAttention, the float32 head, compiled layers and mixed precision in the update."""

import os
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

from lever_grpo.core.rollouts import Rollout
from lever_grpo.models import flash_kernels, layer_passes, precision
from lever_grpo.policies.language.head import Head
from lever_grpo.training.memory.tracker import LiveBytes
from tests.support import models
from tests.support.commands import command
from tests.support.language import (
    Actor,
    gradient,
    perturbed,
    random_tokens,
    sampled_log_probs,
    uneven_prompts,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def groups_of(*lengths):
    return [[Rollout(random_tokens(n, n)) for n in group] for group in lengths]


def results(actor, prompts, groups):
    output = actor.compute_logprobs(prompts, groups)
    return output.log_probs.detach(), gradient(actor, output)


def test_a_prompts_keys_are_not_copied_for_each_completion(chat_model):
    actor, prompts = Actor(chat_model), uneven_prompts(400)

    def kept(count):
        with LiveBytes([]) as tracker:
            output = actor.compute_logprobs(prompts, groups_of([2] * count))
        return tracker.live if output.log_probs.requires_grad else None

    assert kept(16) < 1.1 * kept(1)


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_faulty_flash_kernel_is_left_with_one_sentence(chat_model, monkeypatch, capsys, fault):
    prompts, groups = uneven_prompts(3, 40), groups_of((30, 1, 9), (1, 1))
    expected = results(perturbed(Actor(chat_model)), prompts, groups)
    backward = flash_kernels.CpuFlashKernel.backward

    def faulty(*arguments):
        if fault == "fails":
            raise RuntimeError("planted")
        return [1.1 * part for part in backward(*arguments)]

    monkeypatch.setattr(flash_kernels.CpuFlashKernel, "backward", faulty)
    actor = perturbed(Actor(chat_model))
    assert capsys.readouterr().err.count("without FlashAttention") == 1
    torch.testing.assert_close(results(actor, prompts, groups), expected, atol=1e-4, rtol=1e-4)


def test_cudas_flash_kernel_takes_our_arguments_and_gives_the_shapes_we_expect():
    with FakeTensorMode():
        kernel = flash_kernels.FlashKernel([5, 0, 2], [3, 4, 2], False, torch.device("cpu"))
        query, key = torch.empty(7, 4, 16).half(), torch.empty(9, 2, 16).half()
        output, log_sum_exp = kernel.forward(query, key, key, 0.25)
        gradients = kernel.backward([output, query, key, key, output], log_sum_exp, 0.25)
    assert (output.shape, log_sum_exp.shape) == (query.shape, (4, 7))
    assert [part.shape for part in gradients] == [query.shape, key.shape, key.shape]


@pytest.mark.parametrize("trains_head", [False, True])
def test_half_precision_leaves_the_logits_unrounded(chat_model, trains_head):
    model = Actor(chat_model, "model.dtype=bfloat16", device=DEVICE).backend.model
    weight = model.lm_head.weight.requires_grad_(trains_head)
    head = Head(model, Actor(chat_model).backend.head.tuning, trains_entropy=trains_head)
    generator = torch.Generator().manual_seed(0)
    hidden = (40 * torch.randn(50, weight.shape[1], generator=generator)).to(weight)
    targets = torch.arange(50, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = head.from_hidden(hidden.requires_grad_(), targets, 0.7)
        rounded = (model.lm_head(hidden).float() / 0.7).log_softmax(1).diagonal()
    exact = torch.distributions.Categorical(logits=hidden.float() @ weight.float().T / 0.7)
    truth = exact.log_prob(targets)
    assert (ours.log_probs - truth).abs().max() < 1e-3 < (rounded - truth).abs().mean()
    losses = ours.log_probs + ours.entropy, truth + trains_head * exact.entropy()
    trained = [hidden, weight] if trains_head else [hidden]
    for mine, true in zip(*(torch.autograd.grad(x.sum(), trained) for x in losses), strict=True):
        assert (mine - true).float().norm() < 0.02 * true.float().norm()


@pytest.mark.parametrize("attention", ["shared", "sdpa"])
def test_the_head_runs_only_at_the_tokens_that_the_policy_chose(chat_model, attention):
    actor, prompts = Actor(chat_model, f"execution.attention={attention}"), uneven_prompts(4)
    whole = Rollout(random_tokens(9, 0))
    episode = replace(whole, loss_mask=(True, True, *[False] * 6, True))
    expected = actor.compute_logprobs(prompts, [[whole]]).log_probs[0, [0, 1, 8]]
    rows = []
    layer = actor.model.get_output_embeddings()
    layer.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    output = actor.compute_logprobs(prompts, [[episode]])
    assert rows[-1] == 3
    torch.testing.assert_close(output.log_probs[output.loss_mask], expected)


@pytest.fixture
def compiler():
    """Trace as a GPU would, and leave out the slow writing of a CPU's kernels unless asked."""
    torch.compiler.reset()
    counters.clear()
    backend = os.environ.get("COMPILER", "inductor" if DEVICE == "cuda" else "aot_eager")
    with torch.compiler.set_stance(force_backend=backend):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
def test_layers_compile_once_for_all_lengths_and_give_the_same_gradient(tmp_path, capsys):
    model = models.save_chat(tmp_path, "Qwen2", num_hidden_layers=3)
    settings = ("lora.targets=[v_proj,up_proj]", "model.dtype=float32")
    plain, compiled = (
        perturbed(Actor(model, *settings, f"execution.compile={x}", device=DEVICE))
        for x in (False, True)
    )
    assert "compiled layers" not in capsys.readouterr().err
    graphs = counters["stats"]["unique_graphs"]
    assert graphs >= 4
    for actor in (plain, compiled):
        actor.freeze_reference()
    for lengths, recomputes in [((30, 7, 9), False), ((100, 2), True), ((5, 5, 64), False)]:
        compiled.policy.memory.recomputes = lambda *_, x=recomputes: x
        batch = uneven_prompts(lengths[1], 11), groups_of(lengths, lengths[1:])
        expected = results(plain, *batch)
        torch.testing.assert_close(results(compiled, *batch), expected, atol=1e-3, rtol=1e-3)
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_run_goes_on_without_a_compiler(chat_model, monkeypatch, capsys):
    def no_compiler(*_, **__):
        raise RuntimeError("No working C++ compiler found\nand more")

    monkeypatch.setattr(layer_passes, "_compiled", lambda _: no_compiler)
    actors = [perturbed(Actor(chat_model, f"execution.compile={x}")) for x in (False, True)]
    assert "without compiled layers: No working C++ compiler found." in capsys.readouterr().err
    plain, fallen_back = (results(x, uneven_prompts(4), groups_of((5, 2))) for x in actors)
    torch.testing.assert_close(fallen_back, plain, atol=0, rtol=0)


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "_LEAST_WIDTH", 0)

    def set_to(has_it):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})

    return set_to


@pytest.mark.parametrize("setting", ["lora.r=4", "lora.r=0", "model.quantization=nf4"])
def test_a_cpu_with_bfloat16_updates_in_it_and_samples_as_before(
    chat_model, cpu_with_bfloat16, setting
):
    actors = []
    for has_it in (False, True):
        cpu_with_bfloat16(has_it)
        actors.append(perturbed(Actor(chat_model, setting)))
    assert [actor.policy.precision.name for actor in actors] == ["float32", "bf16-mixed"]
    prompts = uneven_prompts(4, 9)
    groups, again = (actor.sample(prompts, 4, [0, 1]) for actor in actors)
    assert sampled_log_probs(groups).equal(sampled_log_probs(again))
    (_, exact), (_, mixed) = (results(actor, prompts, groups) for actor in actors)
    assert mixed.dtype == torch.float32
    assert 1e-4 * exact.norm() < (mixed - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("began_with_it", [False, True])
def test_a_run_learns_and_resumes_in_its_own_precision_on_another_cpu(
    train, chat_task, cpu_with_bfloat16, began_with_it
):
    cpu_with_bfloat16(began_with_it)
    whole, half = (train(*chat_task, f"grpo.max_steps={steps}") for steps in (24, 12))
    cpu_with_bfloat16(not began_with_it)
    command("train", f"resume={half.path}", "grpo.max_steps=24")
    assert half.last_weights().equal(whole.last_weights())
    rewards = whole.curve("reward/mean")
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3])

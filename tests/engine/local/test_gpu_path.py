"""The kernel, the compiled layers and the graphs: on a GPU, or else rehearsed on a CPU.

There, Triton's interpreter runs the kernel, and a trace stands in for a CUDA graph. Like one, it
repeats the tensor operations and none of the Python around them.
"""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

from lever_grpo.engine.local import graphs
from lever_grpo.engine.local.kv_cache import KVCache, Slots
from lever_grpo.engine.local.paged_attention import PagedAttention
from lever_grpo.models import tuning
from tests.support import models
from tests.support.language import Actor, gap_to_model, perturbed, uneven_prompts

triton = pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_kernel = pytest.mark.skipif(not (HAS_GPU or IS_INTERPRETED), reason="rehearsed in a child")
pytestmark = pytest.mark.slow


@pytest.mark.skipif(HAS_GPU or IS_INTERPRETED, reason="the other tests run here")
def test_the_rehearsal_passes():
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    line = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(line, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()[-4000:]
    assert b"passed, 2 skipped" in result.stdout


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")
def test_the_kernel_compiles_for_an_h100_and_reads_pages_in_wide_loads():
    from triton.backends.compiler import GPUTarget

    from lever_grpo.engine.local.paged_kernel import attend, join

    def assembly(kernel, types, **constants):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(types) if x[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]

    sizes = {"DIM": 128, "DIM_BLOCK": 128, "SPLITS": 4}
    types = ["*i64"] * 3 + ["*bf16"] * 3 + ["*fp32"] * 2 + ["i32", "i32", "fp32"]
    ptx = assembly(attend, types, KEY_HEADS=2, GROUP=6, GROUP_BLOCK=16, PAGE=64, **sizes)
    assert "cp.async.cg.shared.global" in ptx  # 16 bytes at a time, ahead of their use
    assert "st.global" in assembly(join, ["*fp32", "*fp32", "*bf16"], **sizes)


@needs_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if HAS_GPU else torch.float16])
def test_the_kernel_equals_its_twin(dtype, monkeypatch):
    from lever_grpo.engine.local import paged_kernel
    from lever_grpo.engine.local.gpu_runner import KernelAttention

    torch.manual_seed(0)
    page, lengths = 16, torch.tensor([[0], [15], [16], [70]], device=DEVICE)
    tables = (torch.randperm(20, device=DEVICE) + 1).view(4, 5)
    every_slot = torch.arange(21 * page, device=DEVICE)
    slots = Slots(every_slot // page, every_slot % page)
    shapes = [(6, 2, 24), (1, 1, 8), (20, 1, 32)]
    for (heads, key_heads, dim), window, programs in product(shapes, [None, 21], [1, 16]):
        monkeypatch.setattr(paged_kernel, "_BUSY_PROGRAMS", programs)
        past = torch.randn(2, len(every_slot), key_heads, dim, device=DEVICE, dtype=dtype)
        new = [torch.randn(4, n, dim).to(past) for n in (heads, key_heads, key_heads)]
        results = []
        for attention in (KernelAttention, PagedAttention):
            cache = KVCache(1, page, torch.device(DEVICE))
            cache.reserve(21, 21)
            cache.write(0, slots, *past)
            cache.update_addresses()
            output = attention(cache, [window], tables, lengths).attend(0, *new, 0.3)
            results.append((output, cache.keys[0], cache.values[0]))
        tolerance = 1e-5 if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(*results, atol=tolerance, rtol=0)


@pytest.fixture
def recordings(monkeypatch):
    """The rows of each graph that is recorded, with a CPU taking the GPU's path."""

    def trace(_, step, batch):
        step(batch)
        allows_trace = torch._dynamo.config.patch(error_on_nested_fx_trace=False)
        with allows_trace, torch.compiler.set_stance("force_eager"):
            return make_fx(lambda: step(batch), _allow_non_fake_inputs=True)()

    def noting(recorder, step, batch):
        sizes.append(len(batch.tokens))
        return record(recorder, step, batch)

    sizes, record = [], graphs.Recorder.record if HAS_GPU else trace
    monkeypatch.setattr(graphs.Recorder, "record", noting)
    torch.compiler.reset()
    counters.clear()
    if HAS_GPU:
        yield sizes
        return
    small = replace(tuning.GPU, has_triton=True, page_size=16, steps_between_checks=4)
    monkeypatch.setattr(tuning, "CPU", small)
    monkeypatch.setattr(graphs, "_SIZES", (2, 3))
    monkeypatch.setattr(graphs.Recorder, "__init__", lambda _: None)
    monkeypatch.setattr("lever_grpo.engine.local.paged_kernel._BUSY_PROGRAMS", 1)
    with torch.compiler.set_stance(force_backend=os.environ.get("COMPILER", "aot_eager")):
        yield sizes


def ending_actor(folder, *overrides, family="Llama"):
    model = models.save_chat(folder, family, **models.FAMILIES[family])
    settings = (
        "sampling.max_new_tokens=14",
        "sampling.stop=[q,z,j,x,e,t]",
        "lora.targets=all-linear",
    )
    rows = f"sampling.batch_size={20 if HAS_GPU else 4}"
    actor = Actor(model, *settings, rows, "execution.compile=false", *overrides, device=DEVICE)
    actor.runner.sampler.compiles = True  # and not the update's layers, which have their own test
    return perturbed(actor)


@needs_kernel
@pytest.mark.parametrize("family", ["Qwen2", "Gemma3Text"])
def test_graphs_and_compiled_layers_outlast_an_update_and_stay_right(
    tmp_path, recordings, family, capsys
):
    actor = ending_actor(
        tmp_path, "model.dtype=float32", "sampling.frequency_penalty=1", family=family
    )
    prompts = uneven_prompts(5, 30)
    actor.greedy(prompts[:1])
    recorded, compiled = len(recordings), counters["stats"]["unique_graphs"]
    # One size is compiled as it is, and then all others at once: each kind of layer, and the draw.
    assert 4 <= compiled <= 2 * (len(set(actor.backend.windows)) + 1)
    assert recorded == 3
    groups = perturbed(actor).sample(prompts, 3, range(2))
    assert len({len(rollout.actions) for group in groups for rollout in group}) > 1
    assert gap_to_model(actor, prompts, groups) < 2e-3
    assert (len(recordings), counters["stats"]["unique_graphs"]) == (recorded, compiled)
    assert "more slowly" not in capsys.readouterr().err


@needs_kernel
def test_graphs_are_recorded_again_when_the_weights_have_moved(tmp_path, recordings):
    actor, prompts = ending_actor(tmp_path, "model.dtype=float32"), uneven_prompts(5)
    actor.runner.sampler.compiles = False
    actor.greedy(prompts)
    for weight in actor.model.parameters():
        weight.data = weight.data * 1.5
    assert gap_to_model(actor, prompts, actor.sample(prompts, 2, [0])) < 2e-3
    assert len(recordings) == 6


@needs_kernel
@pytest.mark.parametrize("lacking", ["compiled layers", "CUDA graphs", "the Triton kernel"])
def test_a_fast_path_that_fails_or_is_wrong_is_left_with_one_sentence(
    tmp_path, recordings, monkeypatch, capsys, lacking
):
    from lever_grpo.engine.local import gpu_runner

    def fail(*_, **__):
        raise RuntimeError("planted\nand more")

    monkeypatch.setattr(gpu_runner, "_compiled_layer", fail)
    if lacking != "compiled layers":
        monkeypatch.setattr(graphs.Recorder, "record", fail)
    if lacking == "the Triton kernel":
        monkeypatch.setattr(gpu_runner, "paged_attention", lambda *a: torch.ones_like(a[5]))
    actor, prompts = ending_actor(tmp_path, "model.dtype=float32"), uneven_prompts(5)
    assert gap_to_model(actor, prompts, actor.sample(prompts, 2, [0])) < 2e-3
    [said] = [line for line in capsys.readouterr().err.splitlines() if "more slowly" in line]
    cause = "the log-probs differed" if "kernel" in lacking else "planted."
    assert f"without {lacking}: {cause}" in said

"""Where a server goes, what it is started with, and who may talk to it."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
import torch

from lever_grpo.engine.vllm import planning
from lever_grpo.engine.vllm.client import is_loopback
from lever_grpo.engine.vllm.middleware.lever_grpo_key import RequireKey
from lever_grpo.engine.vllm.process import ServerProcess
from lever_grpo.engine.vllm.requirements import Requirements
from tests.support.commands import composed


@pytest.mark.parametrize(
    ("gpus", "heads", "key_heads", "vocabulary", "tensor_parallel"),
    [
        (4, 28, 4, 152064, 4),
        (8, 32, 2, 151936, 8),  # key heads are copied
        (7, 28, 4, 152064, 1),
        (6, 12, 4, 152064, 2),
        (3, 12, 3, 151936, 1),
        (3, 9, 3, 49152, 3),
    ],
)
def test_layers_are_divided_only_as_vllm_can(gpus, heads, key_heads, vocabulary, tensor_parallel):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    arguments = planning.placement_arguments(
        gpus, SimpleNamespace(**sizes, vocab_size=vocabulary), None
    )
    assert arguments[:2] == ["--tensor-parallel-size", str(tensor_parallel)]
    assert ("--data-parallel-size" in arguments) == (tensor_parallel < gpus)


@pytest.mark.parametrize(("budget", "share"), [(80e9, 0.775), (40e9, 0.325), (200e9, 0.775)])
def test_a_server_on_the_trainers_gpu_keeps_to_its_budget(monkeypatch, budget, share):
    card = SimpleNamespace(total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    memory = SimpleNamespace(budget=budget, resident=10e9)
    policy = SimpleNamespace(model=SimpleNamespace(device=0), memory=memory)
    assert planning._share_left(policy) == pytest.approx(share)


@pytest.mark.parametrize(
    ("version", "rank", "is_refused"),
    [("0.32.0", 8, True), ("0.33.0", 8, False), ("0.32.0", 0, False)],
)
def test_a_vllm_that_would_ignore_qwen3_5s_adapter_is_refused(version, rank, is_refused):
    needs = Requirements("model", "float32", 512, 0, rank, model_type="qwen3_5_text")
    assert ("ignores Qwen3.5's adapters" in needs.unmet_by(version, set(), None)) == is_refused


def test_the_server_finds_the_programs_beside_its_python(tmp_path):
    settings = composed("experiment=custom", "sampler=vllm", f"sampler.python={tmp_path}/python")
    needs = Requirements("model", "float32", 512, 0, 0)
    process = ServerProcess(settings.sampler, needs, [], tmp_path / "log", key=None)
    assert process._environment["PATH"].startswith(f"{tmp_path}:")


def test_every_route_but_the_health_check_asks_for_the_key(monkeypatch):
    async def server(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    async def status(route, key):
        transport = httpx.ASGITransport(RequireKey(server))
        async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            return (await client.post(route, headers=headers)).status_code

    monkeypatch.setenv("VLLM_API_KEY", "right")
    tries = [("/collective_rpc", x) for x in (None, "wrong", "right")] + [("/health", None)]
    assert [asyncio.run(status(*each)) for each in tries] == [401, 401, 200, 200]


def test_another_machine_can_not_use_a_loopback_address():
    assert all(is_loopback(f"http://{x}:8000") for x in ("localhost", "127.0.0.1", "[::1]"))
    assert not any(is_loopback(f"http://{x}:8000") for x in ("node7", "192.0.2.1"))

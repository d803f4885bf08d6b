"""Servers for the vLLM tests: the real one if VLLM_PYTHON is set, and otherwise the stand-in."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import torch
import transformers

from lever_grpo.engine.vllm.process import ServerProcess
from lever_grpo.engine.vllm.requirements import Requirements
from tests.support.commands import composed
from tests.support.vllm.http import JsonServer
from tests.support.vllm.stand_in import StandIn

REAL_PYTHON = os.environ.get("VLLM_PYTHON")
# Tiny models need neither compiling nor much of a cache.
REAL_ARGUMENTS = ["--enforce-eager", "--kv-cache-memory-bytes", "200000000", "--max-num-seqs", "64"]
_ROOT = Path(__file__).parents[3]


def own_server(folder):
    """Return the overrides under which a run starts its own server."""
    python = REAL_PYTHON or folder / "python"
    if not REAL_PYTHON:
        module = "tests.support.vllm.stand_in"
        python.write_text(f'#!/bin/sh\ncd {_ROOT}\nexec {sys.executable} -m {module} "$@"\n')
        python.chmod(0o755)
    arguments = ",".join(f"'{word}'" for word in REAL_ARGUMENTS)
    return ["sampler=vllm", f"sampler.python={python}", f"sampler.arguments=[{arguments}]"]


def servers_of(process):
    """Return the living guards of a process's runs, each before all that it has started."""
    living = [child for child in process.children() if child.status() != psutil.STATUS_ZOMBIE]
    lines = {child: child.cmdline() for child in living}
    # Only the servers that the fixtures start are given `--max-loras`.
    guards = [x for x in living if "guard.py" in str(lines[x]) and "--max-loras" not in lines[x]]
    return [member for guard in guards for member in (guard, *guard.children(recursive=True))]


@contextmanager
def running_server(model, folder, has_media=False):
    """Yield the address of a float32 server that takes adapters and full weights alike."""
    needs = Requirements(str(model), "float32", 512, 0, 16, has_media, adapts_vision=has_media)
    if not REAL_PYTHON:
        with StandIn(["--model", needs.model, *needs.arguments()]) as stand_in:
            yield stand_in.url
        return
    settings = composed("experiment=custom", *own_server(folder)).sampler
    arguments = ["--max-loras", "2", "--no-enable-chunked-prefill"]  # chunks crash it on a CPU
    process = ServerProcess(settings, needs, arguments, folder / "vllm.log", key=None)
    try:
        process.start()
        while not _is_up(process.url):
            assert not process.has_ended, process.errors()
            time.sleep(0.5)
        yield process.url
    finally:
        process.kill()


def _is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


class Proxy(JsonServer):
    """Passes requests on to a server, and lets a test tamper with them and with the replies."""

    def __init__(self, target):
        super().__init__()
        self.client = httpx.Client(base_url=target, timeout=120, trust_env=False)
        self.requests = []  # the route and the body of each
        self.before = lambda route, body: None  # may change the body, or return a status and reply
        self.after = lambda route, reply: None  # may change a JSON reply

    def answer(self, method, route, body):
        self.requests.append((route, body))
        if answer := self.before(route, body):
            return answer
        response = self.client.request(method, route, json=body or None)
        if not response.text.startswith("{"):
            return response.status_code, response.text
        self.after(route, reply := response.json())
        return response.status_code, reply

    @property
    def overrides(self):
        """The overrides that make the server behind this proxy the sampler."""
        return ["sampler=vllm", f"sampler.base_url={self.url}"]


def with_wider_heads(folder, seed=0):
    """Give a saved tiny model new weights and attention heads of 32, the least that vLLM takes."""
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.update({"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1})
    text.head_dim, text.initializer_range = 32, 0.1
    if "mrope_section" in text.rope_parameters:
        text.rope_parameters["mrope_section"] = [6, 5, 5]
        # Qwen3-VL's published configs say this. transformers assumes it, and vLLM does not.
        text.rope_parameters["mrope_interleaved"] = config.model_type == "qwen3_vl"
    if tower := getattr(config, "vision_config", None):
        tower.update({"hidden_size": 64, "out_hidden_size": 64, "num_attention_heads": 2})
    kind = "ImageTextToText" if tower else "CausalLM"
    torch.manual_seed(seed)
    getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(folder)
    return folder

"""What a run needs of a vLLM server: the command that starts a right one, and the test of one."""

import shlex
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

OLDEST_VLLM = "0.32"
# These switch on the routes that load weights, which have no authentication.
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that `--max-lora-rank` takes


@dataclass(frozen=True)
class Requirements:
    """The model that a server has to hold, and the abilities that it has to be started with."""

    model: str
    dtype: str
    context: int | None  # tokens; None if the prompts are not known yet
    headroom: int  # more tokens to start it with, since the longest prompt is an estimate
    lora_rank: int  # 0 if the full weights are sent
    has_media: bool = False
    adapts_vision: bool = False  # whether the adapter reaches a tower or a connector
    sleeps: bool = False
    trust_remote_code: bool = False
    model_type: str = ""

    def arguments(self) -> list[str]:
        """Return the arguments of `vllm serve` that meet the requirements, without the model."""
        rank = next((rank for rank in _LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
        context = self.context + self.headroom if self.context else "auto"
        options = {
            f"--dtype {self.dtype} --max-model-len {context}": True,
            "--enable-scale-out --logprobs-mode processed_logprobs --generation-config vllm": True,
            f"--enable-lora --max-lora-rank {rank}": self.lora_rank,
            "--no-mm-device-do-normalize": self.has_media,  # our processor has done that
            "--enable-tower-connector-lora --mm-processor-cache-gb 0": self.adapts_vision,
            "--enable-sleep-mode": self.sleeps,
            "--trust-remote-code": self.trust_remote_code,
        }
        return " ".join(filter(options.get, options)).split()

    def command(self) -> str:
        """Return a shell command that starts a right server, for a message."""
        variables = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
        words = ["vllm", "serve", self.model, "--host", "127.0.0.1", *self.arguments()]
        return " ".join([*variables, shlex.join(words)])

    def unmet_by(self, version: str, routes: set[str], config: dict[str, Any] | None) -> str | None:
        """Say what a server lacks, from its version, its routes and any config that it gave."""
        release = Version(version).release
        if release < Version(OLDEST_VLLM).release:
            return f"is vLLM {version}, and {OLDEST_VLLM} or later is needed"
        ignores_adapter = self.model_type.startswith("qwen3_5") and release < (0, 33)
        if self.lora_rank and ignores_adapter:
            return (
                f"is vLLM {version}, which ignores Qwen3.5's adapters, so 0.33 or later is needed"
            )
        needed = ["/inference/v1/generate", "/server_info"]
        needed += ["/v1/load_lora_adapter"] if self.lora_rank else ["/collective_rpc"]
        if (missing := [route for route in needed if route not in routes]) or config is None:
            return f"was started without the route {' or '.join(missing or ['/server_info'])}"
        model, lora = config["model_config"], config["lora_config"] or {}
        media = model.get("multimodal_config") or {}
        faults = {
            f"has a context of {model['max_model_len']:,} tokens, and {self.context or 0:,} are "
            "needed": model["max_model_len"] < (self.context or 0),
            "reports log-probs from before the temperature": (
                model["logprobs_mode"] != "processed_logprobs"
            ),
            f"takes no adapter of rank {self.lora_rank}": (
                lora.get("max_lora_rank", 0) < self.lora_rank
            ),
            "would normalise the pixels a second time": (
                self.has_media and media.get("mm_device_do_normalize")
            ),
            "would ignore the adapter's vision parts": (
                self.adapts_vision and not lora.get("enable_tower_connector_lora")
            ),
            "can't sleep": self.sleeps and not model["enable_sleep_mode"],
        }
        return ", and ".join(filter(faults.get, faults)) or None

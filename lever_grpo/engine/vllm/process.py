"""A vLLM server as a child process on loopback, which never outlives the run."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from lever_grpo.config.sampler import VllmSampling
from lever_grpo.engine.vllm.requirements import ENVIRONMENT, Requirements
from lever_grpo.runtime.secrets import revealed
from lever_grpo.workers import guard

_ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
_PRIVATE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
_LOOPBACK_INTERFACE = 1  # its index, whatever the system names it
# vLLM would take these for its own ranks', and its sleep mode refuses some allocator settings.
_TRAINER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "PYTORCH_")


class ServerProcess:
    """Starts, kills and starts again one server, always at the same address."""

    def __init__(
        self,
        settings: VllmSampling,
        needs: Requirements,
        placement: list[str],
        log: Path,
        key: str | None,
    ) -> None:
        """Choose the address and the command. With a `key`, every route asks for it."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.python = str(Path(settings.python or sys.executable).expanduser())
        self._command = [self.python, "-m", _ENTRY_POINT, "--model", needs.model]
        self._command += ["--host", "127.0.0.1", "--port", str(port), *needs.arguments()]
        self._command += [*placement, *revealed(settings.arguments)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_TRAINER_VARIABLES)}
        self._environment = inherited | ENVIRONMENT | _PRIVATE
        self._environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(_LOOPBACK_INTERFACE)
        # It runs programs that were installed with it, such as ninja.
        self._prepend("PATH", Path(shutil.which(self.python) or self.python).absolute().parent)
        if key:
            self._command += ["--middleware", "lever_grpo_key.RequireKey"]
            self._environment["VLLM_API_KEY"] = key
            self._prepend("PYTHONPATH", Path(__file__).with_name("middleware"))
        if settings.gpus:
            self._environment["CUDA_VISIBLE_DEVICES"] = _device_names(settings.gpus)
        self._guard: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the server, in place of any earlier one, and return without waiting for it."""
        self.kill()
        with self.log.open("wb") as log:
            self._guard = subprocess.Popen(
                guard.guarded(self._command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )

    def kill(self) -> None:
        """End the server and all of its workers. It holds nothing that needs saving."""
        if self._guard is not None:
            self._guard.send_signal(guard.KILL)
            self._guard.wait()

    @property
    def has_ended(self) -> bool:
        """Whether the server has been started, and is gone."""
        return self._guard is not None and self._guard.poll() is not None

    def last_lines(self, count: int) -> str:
        """Return the end of the server's output."""
        return "\n".join(self.log.read_text(errors="replace").strip().splitlines()[-count:])

    def errors(self) -> str:
        """Return the first errors in the server's output, whose end says only that it failed."""
        lines = self.log.read_text(errors="replace").splitlines()
        errors = dict.fromkeys(line.strip()[:500] for line in lines if "Error: " in line)
        return "\n".join([*errors][:3]) or self.last_lines(5)

    def _prepend(self, variable: str, folder: Path) -> None:
        folders = filter(None, [str(folder), self._environment.get(variable)])
        self._environment[variable] = os.pathsep.join(folders)


def _device_names(gpus: list[int]) -> str:
    """Return CUDA_VISIBLE_DEVICES for these GPUs, which are numbered as the trainer sees them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)

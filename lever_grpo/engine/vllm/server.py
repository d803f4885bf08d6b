"""A vLLM server as a run uses it: checked, given the weights, and brought back when it is lost."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lever_grpo.config.sampler import VllmSampling
from lever_grpo.engine.vllm import weights
from lever_grpo.engine.vllm.client import Client, Json, Refused, ServerLost, connect
from lever_grpo.engine.vllm.process import ServerProcess
from lever_grpo.engine.vllm.requirements import Requirements
from lever_grpo.errors import Outage, UserError
from lever_grpo.runtime import console, shutdown
from lever_grpo.runtime.secrets import revealed

Result = TypeVar("Result")

ORIGINAL = "default"  # vLLM's label of the weights that it started with
MAX_LOSSES = 3  # in one piece of work, which may be what crashes the server
_POLL_SECONDS, _REPORT_SECONDS = 0.25, 20.0


class Server:
    """A server as any rank sees it. After a loss, the rank waits until it has the weights."""

    process: ServerProcess | None = None

    def __init__(self, settings: VllmSampling, needs: Requirements, client: Client) -> None:
        self.settings = settings
        self.needs = needs
        self.client = client
        self._subject = f"vLLM at {client.url}"
        self._is_given_up = False

    def holds(self, label: str) -> bool:
        """Say whether the server is up, and has the weights with this label."""
        try:
            self.client.get("/health")
            if self.needs.lora_rank:
                return any(model["id"] == label for model in self._models())
            return bool(self.client.get("/weight_info").json()["weight_version"] == label)
        except ServerLost:
            return False

    def recover(self, cause: str, label: str) -> None:
        """Return when a lost server has the weights with this label again, or raise `Outage`."""
        self._wait_until(partial(self.holds, label), "has not come back")

    def give_up(self) -> None:
        """End any wait for the server, since the run is over."""
        self._is_given_up = True

    def describe_failure(self, error: Exception) -> str:
        """Return a sentence that says how the server was lost."""
        return f"{self._subject} has failed: {str(error).rstrip('.')}."

    def given_up(self, cause: str) -> Outage:
        """Return the error for a server that was lost too often."""
        return Outage(f"{cause} That is {MAX_LOSSES} times in a row.{self._log_excerpt()}")

    def _wait_until(self, is_ready: Callable[[], bool], failure: str) -> None:
        began = reported_at = time.monotonic()
        while not is_ready():
            waited = time.monotonic() - began
            has_ended = self._is_given_up or (self.process and self.process.has_ended)
            if has_ended or waited > self.settings.outage_timeout or shutdown.held_signals:
                raise Outage(
                    f"{self._subject} {failure} in {waited:.0f} s.{self._log_excerpt()}\n"
                    f"{self._how_to_start()}"
                )
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                latest = f": {self.process.last_lines(1)[-120:]}" if self.process else "."
                console.say(f"Waiting for vLLM, {waited:.0f} s so far{latest}")
                reported_at = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _how_to_start(self) -> str:
        if self.process:
            return (
                f"sampler.python is {self.process.python}, which needs vLLM installed. "
                f"The run starts the equal of:\n  {self.needs.command()}"
            )
        return f"Leave sampler.base_url out, or start one with:\n  {self.needs.command()}"

    def _log_excerpt(self) -> str:
        return f"\n{self.process.errors()}" if self.process else ""

    def _models(self) -> list[Json]:
        """Return the server's base model, and then its adapters."""
        return list(self.client.get("/v1/models").json()["data"])


class Keeper(Server):
    """The server as rank 0 sees it, which checks it, gives it the weights and restarts its own."""

    def __init__(
        self,
        settings: VllmSampling,
        needs: Requirements,
        client: Client,
        process: ServerProcess | None,
    ) -> None:
        super().__init__(settings, needs, client)
        self.process = process
        self._weights: Path | None = None  # the folder of those to use
        self._loaded: Path | None = None
        if process:
            console.say(f"Starting vLLM. Its output goes to {process.log}")
            process.start()
            self._wait_until(client.is_healthy, "did not start")
        self.model_config = self._checked_config()["model_config"]
        self.base_path: str = self._models()[0]["root"]
        self.sleep()

    def serve(self, folder: Path) -> None:
        """Wake the server, and have it load the weights in this folder unless it has."""
        self._weights = folder
        self._despite_losses(self._load_weights)

    def sleep(self) -> None:
        """Have a server that shares the trainer's GPUs free their memory."""
        if self.needs.sleeps:
            self._despite_losses(lambda: self.client.post("/sleep?level=1"))

    def recover(self, cause: str, label: str) -> None:
        self._bring_back(cause)
        self._despite_losses(self._load_weights)

    def detokenize(self, tokens: list[int]) -> str:
        """Return the text that the server's tokenizer makes of these tokens."""
        reply = self._despite_losses(lambda: self.client.post("/detokenize", {"tokens": tokens}))
        return str(reply.json()["prompt"])

    def unload_abandoned(self, root: Path) -> None:
        """Remove the adapters that killed runs have left in a shared server."""
        for model in self._models()[1:]:
            if weights.is_abandoned(Path(model["root"]), root):
                self._unload_adapter(model["id"])

    def leave(self) -> None:
        """Leave a server that is not ours as it was found, if it still answers."""
        with suppress(ServerLost, Refused):
            if self.process is None and self._loaded is not None and self.client.is_healthy():
                self._wake_up()
                if self.needs.lora_rank:
                    self._unload_adapter(weights.label_of(self._loaded))
                else:
                    self._reload(self.base_path, ORIGINAL)

    def _despite_losses(self, work: Callable[[], Result]) -> Result:
        """Do some work with the server. If that is lost, restart it or wait for it, and go on."""
        for losses in range(1, MAX_LOSSES + 1):
            try:
                return work()
            except ServerLost as error:
                cause = self.describe_failure(error)
            if losses < MAX_LOSSES:
                self._bring_back(cause)
        raise self.given_up(cause)

    def _bring_back(self, cause: str) -> None:
        if self._is_given_up:
            raise Outage(cause)
        self._loaded = None
        if self.process:
            console.warn(f"{cause} Starting it again.{self._log_excerpt()}")
            self.process.start()
        else:
            limit = self.settings.outage_timeout
            console.warn(f"{cause} Waiting for up to sampler.outage_timeout={limit:g} seconds.")
        self._wait_until(self.client.is_healthy, "has not come back")
        self._checked_config()

    def _checked_config(self) -> Json:
        """Return the server's config, or raise a `UserError` that says what the server lacks."""
        try:
            version = self.client.get("/version").json()["version"]
            routes, config = set(self.client.get("/openapi.json").json()["paths"]), None
            if "/server_info" in routes:
                config = self.client.get("/server_info?config_format=json").json()["vllm_config"]
            unmet = self.needs.unmet_by(version, routes, config)
        except ServerLost as error:
            unmet = f"can't be reached ({error})"
        except (Refused, ValueError, KeyError) as error:
            unmet = f"does not answer as vLLM does ({error})"
        if not unmet and self.needs.lora_rank:
            label = self.client.get("/weight_info").json()["weight_version"]
            unmet = None if label == ORIGINAL else f"holds another run's full weights, {label}"
        if unmet:
            raise UserError(f"The server at {self.client.url} {unmet}. {self._how_to_start()}")
        assert config is not None
        return dict(config)

    def _load_weights(self) -> None:
        assert self._weights is not None
        self._wake_up()
        if self._loaded == self._weights:
            return
        if self.needs.lora_rank:
            self._load_adapter(self._weights)
        else:
            self._reload(str(self._weights), weights.label_of(self._weights))
        self._loaded = self._weights

    def _load_adapter(self, folder: Path) -> None:
        """Load the adapter under a new name, in place of this run's earlier ones."""
        for model in self._models():
            if model["id"].startswith(folder.parent.name):
                self._unload_adapter(model["id"])
        try:
            adapter = {"lora_name": weights.label_of(folder), "lora_path": str(folder)}
            self.client.post("/v1/load_lora_adapter", adapter)
        except Refused as error:
            raise UserError(f"{error}\nIt has to see the files in sampler.weights_dir.") from None

    def _unload_adapter(self, name: str) -> None:
        with suppress(Refused):  # another run may have been quicker
            self.client.post("/v1/unload_lora_adapter", {"lora_name": name})

    def _reload(self, path: str, label: str) -> None:
        """Replace the server's own weights, which until the end have a label that no run takes."""
        self.client.post("/update_weight_version", {"new_version": f"{label} (partly loaded)"})
        call: dict[str, Any] = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self.client.post("/collective_rpc", call)
        self.client.post("/reset_prefix_cache")
        self.client.post("/update_weight_version", {"new_version": label})

    def _wake_up(self) -> None:
        if self.needs.sleeps and self.client.get("/is_sleeping").json()["is_sleeping"]:
            self.client.post("/wake_up")


@contextmanager
def open_server(
    settings: VllmSampling, needs: Requirements, placement: list[str], folder: Path
) -> Iterator[Keeper]:
    """Yield the server at `sampler.base_url`, or else one that runs for the block."""
    with ExitStack() as stack:
        if settings.base_url is None:
            key: str | None = secrets.token_urlsafe()
            process = ServerProcess(settings, needs, placement, folder / "vllm.log", key)
            stack.callback(process.kill)
            url = process.url
        else:
            key = os.environ.get("VLLM_API_KEY")
            process = None
            url = revealed(settings.base_url).rstrip("/").removesuffix("/v1")
        client = stack.enter_context(connect(url, key, settings.timeout))
        server = Keeper(settings, needs, client, process)
        stack.callback(server.leave)
        server.unload_abandoned(folder.parent)
        yield server

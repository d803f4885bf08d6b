"""A vLLM server as a run uses it: checked, given the weights, and brought back when it is lost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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

_GENERATE = "/inference/v1/generate"
_ORIGINAL = "default"  # vLLM's label of the weights that it started with
_MAX_LOSSES = 3  # in one piece of work, which may be what crashes the server
_POLL_SECONDS, _REPORT_SECONDS = 0.25, 20.0


class Server:
    """Generates with exactly the weights in `self.weights`, which it loads when they are needed."""

    def __init__(
        self,
        settings: VllmSampling,
        needs: Requirements,
        client: Client,
        process: ServerProcess | None,
    ) -> None:
        self.settings, self.needs, self.client, self.process = settings, needs, client, process
        self.weights: Path | None = None  # the folder of the version to use
        self._loaded: Path | None = None
        self._has_left = False
        self._subject = f"vLLM at {client.url}"
        if process:
            console.say(f"Starting vLLM. Its output goes to {process.log}")
            process.start()
            self._wait_until_healthy("did not start")
        self.model_config = self._checked_config()["model_config"]
        self.base_path: str = self._models()[0]["root"]
        self._sleep()

    def generate(
        self, indices: Sequence[int], body_of: Callable[[int], Json], at_once: int
    ) -> list[Json]:
        """Return the reply to each index's request. A loss of the server repeats only the rest."""
        replies: dict[int, Json] = {}

        def send_the_rest() -> None:
            self._wake_up()
            label = self._load_weights()
            # The salt keeps the prefix cache of other weights out, whether or not it was cleared.
            served = {"model": label if self.needs.lora_rank else None, "cache_salt": label}
            rest = [index for index in indices if index not in replies]
            arriving = self.client.post_all(_GENERATE, rest, lambda i: body_of(i) | served, at_once)
            for index, reply in arriving:
                self._check_provenance(reply, _ORIGINAL if self.needs.lora_rank else label)
                replies[index] = reply
            self._sleep()

        self._despite_losses(send_the_rest)
        return [replies[index] for index in indices]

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
        self._has_left = True
        with suppress(ServerLost, Refused):
            if self.process is None and self._loaded is not None and self.client.is_healthy():
                self._wake_up()
                if self.needs.lora_rank:
                    self._unload_adapter(weights.label_of(self._loaded))
                else:
                    self._reload(self.base_path, _ORIGINAL)

    def _despite_losses(self, work: Callable[[], Result]) -> Result:
        """Do some work with the server. If that is lost, restart it or wait for it, and go on."""
        for losses in range(1, _MAX_LOSSES + 1):
            try:
                return work()
            except (ServerLost, Refused) as error:
                if isinstance(error, Refused) and not (error.status == 404 and self._loaded):
                    raise  # and a 404 is what a restarted server says of our adapter
                cause = f"{self._subject} has failed: {str(error).rstrip('.')}."
            if self._has_left:  # the run has ended while its next step was being sampled
                break
            if losses < _MAX_LOSSES:
                self._recover(cause)
        raise Outage(f"{cause} That is {_MAX_LOSSES} times in a row.{self._log_excerpt()}")

    def _recover(self, cause: str) -> None:
        self._loaded = None
        if self.process:
            console.warn(f"{cause} Starting it again.{self._log_excerpt()}")
            self.process.start()
        else:
            limit = self.settings.outage_timeout
            console.warn(f"{cause} Waiting for up to sampler.outage_timeout={limit:g} seconds.")
        self._wait_until_healthy("has not come back")
        self._checked_config()

    def _wait_until_healthy(self, failure: str) -> None:
        began = reported_at = time.monotonic()
        while not self.client.is_healthy():
            waited, has_ended = time.monotonic() - began, self.process and self.process.has_ended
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
            unmet = None if label == _ORIGINAL else f"holds another run's full weights, {label}"
        if unmet:
            raise UserError(f"The server at {self.client.url} {unmet}. {self._how_to_start()}")
        assert config is not None
        return dict(config)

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

    def _load_weights(self) -> str:
        """Have the server load `self.weights` unless it has, and return their label."""
        assert self.weights is not None
        label, previous = weights.label_of(self.weights), self._loaded
        if previous != self.weights:
            if self.needs.lora_rank:
                self._load_adapter(label)
            else:
                self._reload(str(self.weights), label)
            self._loaded = self.weights
        return label

    def _load_adapter(self, label: str) -> None:
        """Load the adapter under a new name, in place of this run's earlier ones."""
        assert self.weights is not None
        for model in self._models():
            if model["id"].startswith(self.weights.parent.name):
                self._unload_adapter(model["id"])
        try:
            adapter = {"lora_name": label, "lora_path": str(self.weights)}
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

    def _check_provenance(self, reply: Json, label: str) -> None:
        """Raise `ServerLost` unless every choice is whole, and from weights with this label."""
        for choice in reply["choices"]:
            if choice["finish_reason"] not in ("stop", "length"):
                raise ServerLost(f"it ended a request with {choice['finish_reason']!r}")
            if (labels := {span["version"] for span in choice["weight_versions"]}) != {label}:
                raise ServerLost(
                    f"it sampled with the weights {', '.join(sorted(labels))}, as it does after a "
                    "restart or when another run loads its own"
                )

    def _sleep(self) -> None:
        if self.needs.sleeps:
            self.client.post("/sleep?level=1")

    def _wake_up(self) -> None:
        if self.needs.sleeps and self.client.get("/is_sleeping").json()["is_sleeping"]:
            self.client.post("/wake_up")


@contextmanager
def open_server(
    settings: VllmSampling, needs: Requirements, placement: list[str], folder: Path
) -> Iterator[Server]:
    """Yield the server at `sampler.base_url`, or else one that runs for the block."""
    with ExitStack() as stack:
        process = None
        if settings.base_url is None:
            process = ServerProcess(settings, needs, placement, folder / "vllm.log")
            stack.callback(process.kill)
        given = revealed(settings.base_url)
        url = process.url if process else given.rstrip("/").removesuffix("/v1")
        client = stack.enter_context(connect(url, settings.timeout))
        server = Server(settings, needs, client, process)
        stack.callback(server.leave)
        server.unload_abandoned(folder.parent)
        yield server

"""The sampler that has a vLLM server generate. Rank 0 keeps the server, and each rank asks it."""

import itertools
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.sampler import VllmSampling
from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.files import remove
from lever_grpo.engine.protocol import NamedWeights, Reply, Request, Sampler
from lever_grpo.engine.vllm.client import Refused, connect, is_loopback
from lever_grpo.engine.vllm.completions import Completions
from lever_grpo.engine.vllm.dispatch import Dispatcher, Served
from lever_grpo.engine.vllm.planning import plan_server
from lever_grpo.engine.vllm.server import Keeper, Server, open_server
from lever_grpo.engine.vllm.serving import write_for_server
from lever_grpo.engine.vllm.weights import label_of, run_folder
from lever_grpo.models.fingerprint import WEIGHTS, fingerprint
from lever_grpo.policies.language.policy import HALF_PRECISION_TOLERANCE, LanguagePolicy
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import ranks

_VOCABULARY_PROBES = 64


class VllmSampler(Sampler[Rendered]):
    """Generates completions in a vLLM server, which gets the adapter or the full weights."""

    has_own_weights = True
    draws_from_policy = False

    _keeper: Keeper  # on rank 0, while the sampler is running
    _folder: Path
    _weights: Path | None = None  # the folder of the latest that were written

    def __init__(self, policy: LanguagePolicy, config: LanguageConfig, context: int | None) -> None:
        """Plan the server. `context` is the most tokens in a prompt and its completion."""
        assert isinstance(config.sampler, VllmSampling)
        super().__init__(config.sampling.temperature)
        self.policy = policy
        self.settings = config.sampler
        self.decoding = config.sampling
        self._needs, self._placement = plan_server(policy, config, context)
        root = self.settings.weights_dir or Path(config.cache_dir, "vllm")
        self._root = Path(root).expanduser().resolve()
        is_processed = self.decoding.changes_probabilities or policy.renderer.placeholder_ids
        self.reports_policy_log_probs = not is_processed
        self._sendings = itertools.count()
        self._is_awake = False
        self._unanswered = 0
        self._counted_until = 0.0

    @property
    def sampling_ranks(self) -> Sequence[int]:
        return self._ranks

    @contextmanager
    def running(self) -> Iterator[None]:
        def open_and_describe() -> tuple[Path, str, str | None, str, bool]:
            folder = stack.enter_context(run_folder(self._root))
            parts = self.settings, self._needs, self._placement, folder
            self._keeper = stack.enter_context(open_server(*parts))
            client, served = self._keeper.client, self._keeper.model_config
            is_exact = "float32" in served["dtype"] and not served["quantization"]
            return folder, client.url, client.key, socket.gethostname(), is_exact

        with ExitStack() as stack:
            self._make_room()
            self._folder, url, key, host, is_exact = ranks.on_rank_zero(open_and_describe)
            self.logprob_tolerance = 0 if is_exact else HALF_PRECISION_TOLERANCE
            self.weights_version = self._weights = None
            client = stack.enter_context(connect(url, key, self.settings.timeout))
            is_keeper = ranks.rank() == 0
            is_its_address = host == socket.gethostname() or not is_loopback(url)
            reach = ranks.gather(lambda: is_keeper or (is_its_address and client.is_healthy()))
            self._ranks = [rank for rank, reaches in enumerate(reach) if reaches]
            server = self._keeper if is_keeper else Server(self.settings, self._needs, client)
            stack.callback(server.give_up)
            self._portal = client.portal
            self._dispatcher = Dispatcher(client, server)
            parts = self.policy.renderer, self.decoding, self.policy.precision.weights
            self._completions = Completions(self._dispatcher, *parts)
            if is_keeper and len(self._ranks) > 1:
                self._portal.start_task_soon(self._dispatcher.watch, self._keeper)
            yield

    @contextmanager
    def awake(self) -> Iterator[None]:
        if self._is_awake:
            yield
            return
        assert self._weights is not None
        assert self.weights_version is not None
        weights = self._weights
        if self._dispatcher.served is None:
            self._make_room()
            ranks.on_rank_zero(lambda: self._keeper.serve(weights))
            self._portal.call(
                self._dispatcher.open, Served(label_of(weights), self.weights_version)
            )
        self._is_awake = True
        try:
            yield
        finally:
            self._is_awake = False
        if self._needs.sleeps:
            self._hold_requests()
            ranks.on_rank_zero(lambda: self._keeper.sleep())

    def update_weights(self, weights: NamedWeights, version: int) -> None:
        """Write the weights to disk. The server loads them when it is next woken."""

        def write() -> None:
            try:
                if ranks.rank() == 0:
                    if earlier:  # first, so that the disk needs room for only one
                        remove(earlier)
                    write_for_server(
                        self.policy.model, remaining, self.policy.precision.weights, folder
                    )
            finally:  # gathering a weight takes every rank, also after one has failed
                deque(remaining, maxlen=0)

        self._hold_requests()
        earlier = self._weights
        # A version may be sent twice, with other values, when a callback has swapped them.
        self._weights = folder = self._folder / f"{next(self._sendings)}-{version}"
        remaining = iter(weights)
        ranks.on_all(write)
        self.weights_version = version

    def submit(self, request: Request[Rendered]) -> Reply:
        return self._portal.start_task_soon(self._answer, request)

    def difference(self, prompts: Sequence[Rendered]) -> str | None:
        server, renderer = self._keeper, self.policy.renderer
        if self._needs.lora_rank:  # full weights replace the server's
            ours, theirs = (fingerprint(name) for name in (self._needs.model, server.base_path))
            if WEIGHTS in ours and theirs.get(WEIGHTS, ours[WEIGHTS]) != ours[WEIGHTS]:
                return f"It serves {server.base_path}, whose weights are not {self._needs.model}'s."
        size = len(renderer.tokenizer)
        tokens = [*range(0, size, max(size // _VOCABULARY_PROBES, 1)), *renderer.end_ids]
        if server.detokenize(tokens) != renderer.tokenizer.decode(tokens):
            return f"Its tokenizer, that of {server.base_path}, reads tokens as other text."
        for prompt in prompts:
            try:
                sent, read = self._portal.call(self._completions.prompt_as_read, prompt)
            except Refused as error:
                return str(error)
            if sent != read:
                return f"It was sent a prompt of {len(sent)} tokens, and read {len(read)} others."
        return None

    async def _answer(self, request: Request[Rendered]) -> list[Rollout]:
        self._count_time(change=1)
        try:
            rollouts = await self._completions.answer(request)
        finally:
            self._count_time(change=-1)
        self.throughput.tokens += sum(len(rollout.actions) for rollout in rollouts)
        return rollouts

    def _count_time(self, change: int) -> None:
        """Count the seconds in which some request was unanswered, as their number changes."""
        now = time.perf_counter()
        if self._unanswered:
            self.throughput.seconds += now - self._counted_until
        self._counted_until = now
        self._unanswered += change

    def _hold_requests(self) -> None:
        """Let the server finish what it has. Rank 0 goes last, since it watches for the others."""
        for is_my_turn in (ranks.rank() > 0, ranks.rank() == 0):
            ranks.on_all(self._close_dispatcher if is_my_turn else lambda: None)

    def _close_dispatcher(self) -> None:
        self._portal.call(self._dispatcher.close)

    def _make_room(self) -> None:
        """Free the memory that every rank has cached, if the server is about to need it."""
        if self._needs.sleeps:
            ranks.on_all(torch.cuda.empty_cache)

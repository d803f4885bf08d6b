"""Replaying a decoding step as a CUDA graph, which spares the host its thousands of launches."""

import warnings
from collections.abc import Callable

import torch

from lever_grpo.engine.local.draw import Drawn
from lever_grpo.engine.local.model_runner import Batch
from lever_grpo.policies.memory_plan import SamplingLimits

Step = Callable[[Batch], Drawn]
Replay = Callable[[], Drawn]  # its tensors are written over by the next replay of any graph

_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)


class DecodingGraphs:
    """A recording of the step for each of a few batch sizes, all reading the same tensors.

    A batch takes the smallest size that holds it. The rows left over are zeros, which makes each
    the first token of a sequence in the scratch page.
    """

    def __init__(self, step: Step, like: Batch, limits: SamplingLimits) -> None:
        like = like._replace(tables=like.tables.new_empty(0, limits.pages_of_a_row))
        self._inputs = [x.new_zeros(limits.rows, x.shape[1]) for x in like.tensors()]
        Batch.of_tensors(self._inputs).choices.temperatures.fill_(1)
        sizes = [*(size for size in _SIZES if size < limits.rows), limits.rows]
        recorder = Recorder()
        self._replays: dict[int, Replay] = {}
        for size in reversed(sizes):  # so that the smaller ones fit into the largest one's memory
            batch = Batch.of_tensors([tensor[:size] for tensor in self._inputs])
            _clear(batch)
            self._replays[size] = recorder.record(step, batch)

    def run(self, batch: Batch, steps: int) -> Drawn:
        """Make some decoding steps from this batch, with no wait between them."""
        rows = len(batch.tokens)
        size = min(size for size in self._replays if size >= rows)
        for static, tensor in zip(self._inputs, batch.tensors(), strict=True):
            static[:rows, : tensor.shape[1]] = tensor
        _clear(Batch.of_tensors([tensor[rows:size] for tensor in self._inputs]))
        replay = self._replays[size]
        results = [Drawn(*(tensor[:rows].clone() for tensor in replay())) for _ in range(steps)]
        return Drawn.joined(results, dim=1)


class Recorder:
    """Records CUDA graphs that share their memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, step: Step, batch: Batch) -> Replay:
        """Capture a step on these tensors, and return a function that makes it again."""
        step(batch)  # compiles, which waits for the device
        # A step that waits for the device can't be captured, and a failed capture can leave CUDA
        # unusable. So a trial comes first, in which waiting is an ordinary error.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):  # for NCCL
            drawn = step(batch)

        def replay() -> Drawn:
            graph.replay()
            return drawn

        return replay


def _clear(batch: Batch) -> None:
    """Make all rows of a batch padding."""
    for tensor in (batch.positions, batch.lengths, batch.tables[:, :1]):
        tensor.zero_()

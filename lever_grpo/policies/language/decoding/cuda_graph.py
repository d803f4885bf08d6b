"""Replaying a decoding step as a CUDA graph, which spares the host its thousands of launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from lever_grpo.runtime import console

Step = Callable[[Tensor], Tensor]  # from each row's newest token to its next logits

_STEPS_BEFORE_RECORDING = 4  # with the same shapes; a recording costs about as much


class ReplayedStep:
    """Runs a step directly at first, and replays a recording of it once its shapes have settled.

    The step has to be repeatable: running it twice must leave what running it once does.
    """

    def __init__(self, step: Step, may_record: bool) -> None:
        self.step, self.may_record = step, may_record
        self.forget()

    def forget(self) -> None:
        """Drop the recording, after a tensor that it reads has been replaced."""
        self._replay: Step | None = None
        self._calls = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the step's logits, which the next call may overwrite."""
        self._calls += 1
        if self._replay:
            return self._replay(tokens)
        logits = self.step(tokens)
        if self.may_record and self._calls == _STEPS_BEFORE_RECORDING:
            try:
                replay = record(self.step, tokens)
                torch.testing.assert_close(replay(tokens), logits, atol=0.25, rtol=0.02)
                self._replay = replay
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AssertionError) as error:
                self.may_record = False
                console.say(f"Sampling without CUDA graphs: {str(error).splitlines()[0][:100]}")
        return logits


def record(step: Step, tokens: Tensor) -> Step:
    """Capture a step as a CUDA graph, and return a function that replays it on other tokens."""
    inputs, graph = tokens.clone(), torch.cuda.CUDAGraph()
    # A step that waits for the device can't be captured, and a failed capture can leave CUDA
    # unusable. So a trial comes first, in which waiting is an ordinary error.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads too
        logits = step(inputs)

    def replay(tokens: Tensor) -> Tensor:
        inputs.copy_(tokens)
        graph.replay()
        return logits

    return replay

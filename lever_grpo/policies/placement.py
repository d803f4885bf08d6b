"""Where a policy's weights are: whole on every rank, as here, or divided among the ranks.

Where they are divided, each method is a collective call, and only the first rank keeps copies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")
Swap = Sequence[tuple[Tensor, Tensor]]  # weights, each with its stand-in


class Placement:
    is_sharded = False
    keeps_copies = True

    def run(self, work: Callable[[], Result]) -> Result:
        """One scoring pass. Every rank makes the same number of them."""
        return work()

    def gathered(self) -> AbstractContextManager[None]:
        """Inside it the weights are whole and plain, and `run` is no longer a collective call."""
        return nullcontext()

    def read(self, weight: Tensor) -> Tensor:
        """The whole of a weight, or of a stand-in."""
        return weight.detach()

    def write(self, weight: Tensor, value: Tensor | None) -> None:
        """`value` is None on a rank that keeps no copies."""
        assert value is not None
        weight.data.copy_(value)

    def stand_in(self, weight: Tensor) -> Tensor:
        """A frozen copy, which `swapped` can put in the weight's place."""
        return weight.detach().clone()

    @contextmanager
    def swapped(self, pairs: Swap) -> Iterator[None]:
        own = [weight.data for weight, _ in pairs]
        try:
            for weight, other in pairs:
                weight.data = other.to(weight.device)
            yield
        finally:
            for (weight, _), data in zip(pairs, own, strict=True):
                weight.data = data

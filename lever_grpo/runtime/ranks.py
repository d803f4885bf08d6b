"""Communication between a run's ranks. Every rank makes the same calls here, in the same order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lever_grpo.errors import Outage, Unscorable, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
_gloo_group: Any = None


def connect(timeout: timedelta) -> None:
    """Create the gloo process group that carries the ranks' messages.

    NCCL won't do: in it, a rank that waits for one that has ended can't be stopped by a signal.
    """
    global _gloo_group
    _gloo_group = dist.new_group(backend="gloo", timeout=timeout)


def host_group() -> Any:
    """Return the process group for tensors that lie in host memory."""
    return _gloo_group


def world_size() -> int:
    """Return the number of ranks, which is 1 outside a distributed run."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """Return this process's rank, which is 0 outside a distributed run."""
    return dist.get_rank() if dist.is_initialized() else 0


def gather(work: Callable[[], Result]) -> list[Result]:
    """Run `work` on every rank, and return all ranks' results to each of them.

    If one rank raises, all do, so that none is left waiting.
    """
    if world_size() == 1:
        return [work()]
    try:
        result, error = work(), None
    except Exception as caught:
        result, error = None, caught
    # An error is sent as text, since an exception need not survive pickling.
    report = None if error is None else (_shared_error_type(error), str(error) or repr(error))
    replies: list[Any] = [None] * world_size()
    dist.all_gather_object(replies, (result, report), _gloo_group)
    if error is not None:
        raise _marked_as_shared(error)
    for other_rank, (_, report) in enumerate(replies):
        if report is not None:
            kind, message = report
            error = kind(message) if kind else RuntimeError(f"rank {other_rank} failed: {message}")
            raise _marked_as_shared(error)
    # This rank keeps its own result, and not a copy, which may lack what can't be pickled.
    replies[rank()] = result, None
    return [result for result, _ in replies]


def is_shared(error: BaseException) -> bool:
    """Return whether every rank is known to be raising this error, so they can still act as one."""
    return world_size() == 1 or "is_on_all_ranks" in vars(error)


def _marked_as_shared(error: Exception) -> Exception:
    vars(error)["is_on_all_ranks"] = True
    return error


def _shared_error_type(error: Exception) -> type[Exception] | None:
    """Return the type that the other ranks raise for this error, or None if it is unexpected."""
    kinds = (Unscorable, Outage, UserError, OSError)
    return next((kind for kind in kinds if isinstance(error, kind)), None)


def all_gather(value: Result) -> list[Result]:
    """Return every rank's value, on every rank."""
    return gather(lambda: value)


def share_of(items: Sequence[Item], among: Sequence[int]) -> Sequence[Item]:
    """Return the items that this rank gets when they are dealt to these ranks."""
    return items[among.index(rank()) :: len(among)] if rank() in among else []


def split(
    work: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    among: Sequence[int] | None = None,
) -> list[Result]:
    """Deal the items to all ranks or to some, and give every rank all the results, in order."""
    among = among or range(world_size())
    share = share_of(items, among)
    parts = gather(lambda: work(share) if share else [])
    return [parts[among[i % len(among)]][i // len(among)] for i in range(len(items))]


def on_all(work: Callable[[], Result]) -> Result:
    """Run `work` on every rank and return this rank's result. If one rank raises, all do."""
    results: list[Result] = []
    gather(lambda: results.append(work()))
    return results[0]


def on_rank_zero(work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0 alone. The other ranks wait, and get its result."""
    results: list[Any] = gather(work if rank() == 0 else lambda: None)
    return results[0]


@contextmanager
def crash_on_error() -> Iterator[None]:
    """Turn a `UserError` or `OSError` into a `RuntimeError`, on every rank but rank 0.

    A rank normally ends quietly after a user's mistake, since rank 0 reports it. Inside a forward
    or backward pass the other ranks can't be told in time, so the rank has to crash.
    """
    try:
        yield
    except (UserError, OSError) as error:
        if rank() == 0:
            raise
        raise RuntimeError(f"rank {rank()} failed: {error}") from error

"""Adding up the bytes of the tensors that are alive."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # where torch's own docs take it from


class LiveBytes(TorchDispatchMode):
    """Within its block, counts the given tensors and every operation's results until they go."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._add(tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._add(result if isinstance(result, tuple | list) else [result])
        return result

    def _add(self, values: Iterable[object]) -> None:
        for value in values:
            if not isinstance(value, Tensor) or value.is_mkldnn:
                continue
            if (storage := value.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self.live += (size := storage.nbytes())
                weakref.finalize(storage, self._remove, size)
        self.peak = max(self.peak, self.live)

    def _remove(self, size: int) -> None:
        self.live -= size

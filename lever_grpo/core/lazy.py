"""A dataclass field that is computed when it is first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Lazy(Generic[Value]):
    """It takes a value, or a function from the field's owner to that value.

    Of a million examples, a run may use a few hundred. Only those need their tokens or their pool.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.stored_as = f"_{name}"

    def __set__(self, instance: object, value: Value | Callable[[Any], Value]) -> None:
        object.__setattr__(instance, self.stored_as, value)

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        # On the class this raises AttributeError, which tells dataclasses there is no default.
        value: Any = getattr(instance, self.stored_as)
        if callable(value):
            self.__set__(instance, value := value(instance))
        return value

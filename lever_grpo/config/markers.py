"""Markers that declare, on a setting's own field, how the commands treat that setting.

Write them in the field's annotation: `timeout: Annotated[PositiveFloat, FreeOnResume]`. A marker on
a section covers all its keys, and a marker implies its base classes. A recipe's section may declare
an inherited field again to add markers, and the inherited ones stay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args, get_origin

from lever_grpo.config.section import Section


class LocalPath:
    """The value may name local files or folders, which are stored absolute and watched for change.

    A value that names nothing local stays as it is, since it may be on the Hub.
    """


class FunctionName:
    """The value may be FILE.py:FUNCTION, whose file is treated as a `LocalPath` is."""


class MayHoldSecret:
    """The value may hold a key or a password, in whose place the config keeps a reference."""


class TypedText:
    """The value is text, in which `\\n` on a command line stands for a line break."""


class FreeOnBranch:
    """A run that branches from another's checkpoint may change the setting."""


class FreeOnResume(FreeOnBranch):
    """A resumed run may change the setting."""


class FreeOnEvaluate:
    """`evaluate` may change the finished run's setting."""


class FreeOnPredict(FreeOnEvaluate):
    """`predict` may change the finished run's setting."""


class UsedByCollect:
    """`collect` reads the setting. It warns of an override of any other."""


class GrpoOnly(FreeOnBranch):
    """No stage before GRPO depends on the setting, so jobs that differ in it share those stages."""


class SameSweep:
    """A sweep whose command line differs only in the setting continues in the same folder."""


class Incidental(FreeOnResume):
    """The setting says how a run is carried out or watched, and not what it learns.

    Runs that differ only in such settings are compared, and reused by a sweep, as the same run.
    """


class PerMachine(Incidental, SameSweep, UsedByCollect):
    """The top-level setting is this machine's: a finished run is used without its stored value."""


@dataclass(frozen=True)
class Unused:
    """The setting has no effect when `when(config)` holds, and an override of it is refused."""

    when: Callable[[Any], object]
    reason: str


class Skipped(Unused):
    """The setting's stage is skipped when `when(config)` holds, and an override gets a warning.

    It is not refused, since a sweep may skip the stage in only some of its jobs.
    """


class StillUsed:
    """The setting is exempt from an `Unused` or `Skipped` marker on its section."""


def marked_keys(marker: type, *schemas: type[Section]) -> list[str]:
    """Return the dotted keys of the settings and sections that have `marker` in any schema."""
    fields = (field for schema in schemas for field in _fields(schema))
    keys = (key for key, markers in fields if any(_is_subclass(other, marker) for other in markers))
    return list(dict.fromkeys(keys))


def unused_settings(config: Section, kind: type[Unused]) -> dict[str, str]:
    """Return the reason for each key or section whose marker of exactly this `kind` applies."""
    fields, reasons = _fields(type(config)), dict[str, str]()
    for key, markers in fields:
        for marker in markers:
            if type(marker) is kind and marker.when(config):
                inner = {name: marks for name, marks in fields if name.startswith(f"{key}.")}
                covered = [name for name, marks in inner.items() if StillUsed not in marks]
                keys = covered if len(covered) < len(inner) else [key]
                reasons |= dict.fromkeys(keys, marker.reason)
    return reasons


@cache
def _fields(schema: type[Section], prefix: str = "") -> list[tuple[str, list[Any]]]:
    """Return the dotted key and markers of every field, in every section that the schema allows."""
    fields = []
    declarations = [base.model_fields for base in schema.__mro__ if issubclass(base, Section)]
    for name, field in schema.model_fields.items():
        markers = [mark for base in declarations if name in base for mark in base[name].metadata]
        fields.append((prefix + name, markers))
        members: list[Any] = [field.annotation, *get_args(field.annotation)]  # of a union too
        for member in members:
            if _is_subclass(member, Section) and get_origin(field.annotation) is not dict:
                fields += _fields(member, f"{prefix}{name}.")
    return fields


def _is_subclass(candidate: object, base: type) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, base)

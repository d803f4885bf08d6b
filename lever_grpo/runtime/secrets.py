"""Keeping keys and passwords out of everything that a run stores or shows.

A setting holds `${oc.env:NAME}` in a secret's place, and whatever uses the setting reveals it.
"""

import os
import re
from typing import Any

from lever_grpo.errors import UserError

_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD)?|CREDENTIALS?)(_\d+)?$", re.I)
_SECRET_NAME = (
    r"(?:api[-_]?key|(?:access|secret|private)[-_]key|(?:api|access|auth|hf)[-_]token|secret"
    r"|passw(?:or)?d|credentials?|(?<![^.?&])(?:token|key|authorization))"
)
_SECRET_IN_TEXT = re.compile(
    r"://(?:[^/\s:@$]*:)?([^/\s]+)@"  # a URL's password
    rf"""|(?:{_SECRET_NAME}["']?[=:] ?["']?(?!Bearer )|\bBearer )([^\s"',&}}\]]+)"""
    r"|\b((?:sk|hf|ghp)[-_][\w-]{12,})",  # the keys of well-known services
    re.I,
)
_SHORTEST = 8  # characters; a shorter value would be found in innocent text
_LONGEST_MESSAGE = 100_000  # characters
_declared: set[str] = set()  # the variables that hold a secret, whatever their names


def declare(*names: str) -> None:
    """Treat these environment variables as secrets."""
    _declared.update(names)


def variables_in(value: object) -> list[str]:
    """Return the environment variables that a setting refers to, at any depth."""
    return _REFERENCE.findall(str(value))


def concealed(key: str, value: Any) -> Any:
    """Return a setting with a reference in each secret's place, at any depth.

    A secret that was typed out is moved into a variable of this process, which ranks inherit.
    """
    if isinstance(value, dict):
        return {name: concealed(f"{key}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [concealed(key, inner) for inner in value]
    if not isinstance(value, str) or _REFERENCE.search(value):
        return value
    is_secret = value and re.search(f"{_SECRET_NAME}$", key, re.I)
    found = [value] if is_secret else [*_of_environment(), *_written_in(value)]
    for number, secret in enumerate(secret for secret in found if secret in value):
        known = (name for name in _variables() if os.environ[name] == secret)
        name = next(known, re.sub(r"\W", "_", f"LEVER_GRPO_{key}_SECRET_{number}").upper())
        os.environ[name] = secret
        value = f"${{oc.env:{name}}}".join(value.rsplit(secret, 1))
    return value


def revealed(value: Any) -> Any:
    """Return a setting with its secrets, at any depth. Raise `UserError` if one is not set."""
    if isinstance(value, dict):
        return {name: revealed(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(revealed, value))
    for name in set(variables_in(value)) - set(os.environ):
        raise UserError(
            f"The run does not store the secret in {value}. Set the environment variable {name}, "
            "or give that setting again."
        )
    return _REFERENCE.sub(lambda x: os.environ[x[1]], value) if isinstance(value, str) else value


def hidden(text: str, is_error: bool = True) -> str:
    """Return text without the environment's secrets, and an error without what looks like one."""
    for secret in [*_of_environment(), *_written_in(text if is_error else "")]:
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[secret]")
    return text


def message_of(error: BaseException) -> str:
    """Return the start of an error's message, without secrets."""
    return hidden(str(error)[:_LONGEST_MESSAGE])


def _variables() -> list[str]:
    return [name for name in os.environ if name in _declared or _SECRET_VARIABLE.search(name)]


def _of_environment() -> list[str]:
    """Return the secrets in the environment, longest first. A word or a path is taken for none."""
    values = (os.environ[name] for name in _variables())
    opaque = (x for x in values if not re.fullmatch(r"[a-z_]{,15}|[/~].*", x))
    return sorted((x for x in opaque if len(x) >= _SHORTEST), key=len, reverse=True)


def _written_in(text: str) -> list[str]:
    found = ("".join(groups) for groups in _SECRET_IN_TEXT.findall(text))
    return [secret for secret in found if "${" not in secret]

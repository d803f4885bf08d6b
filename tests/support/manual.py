"""Finding what a page of the manual states that can be checked: its links and its code."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

_FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
_COMMAND = re.compile(r"(python|pip|pytest|make|lever-grpo) ")
_SETTING = re.compile(r"\+?[a-z][\w./]*=(?!=)")  # and not a pinned version
_PATH = re.compile(r"[\w./-]+(/|\.py|\.yaml|\.md|\.ipynb)")
_NAME = re.compile(r"[A-Za-z_]\w*(\.[\w*]+)*")
# A table whose second column is headed "here" has another project's names in its first.
_FOREIGN_TABLE = re.compile(r"^\| [^|]* \| here \|\n(?:\|.*\n)+", re.M)


@dataclass(frozen=True)
class Claim:
    """A piece of a page, and its kind: link, command, python, json, setting, path or name."""

    kind: str
    text: str


def claims_in(page: str) -> list[Claim]:
    """Return the distinct claims in a page's Markdown."""
    prose = _FOREIGN_TABLE.sub(_without_first_column, _FENCED_BLOCK.sub("", page))
    claims = [Claim("link", link) for link in re.findall(r"\]\((?!http)([^)]*)\)", prose)]
    for language, block in _FENCED_BLOCK.findall(page):
        if language == "bash":
            claims += [Claim("command", line) for line in _shell_lines(block)]
        elif language:
            claims.append(Claim(language, block))
    for code in re.findall("`([^`]+)`", prose):
        claims += _inline_claims(code)
    return list(dict.fromkeys(claims))


def settings_in(line: str) -> list[str]:
    """Return the `key=value` words of a command line."""
    return [word for word in shlex.split(line, comments=True) if _SETTING.match(word)]


def _without_first_column(table: re.Match) -> str:
    return re.sub(r"^\|[^|]*", "", table[0], flags=re.M)


def _shell_lines(script: str) -> Iterator[str]:
    """Yield a script's commands, with continued lines joined and its own variables expanded."""
    variables = {}
    for line in script.replace("\\\n", " ").splitlines():
        if assignment := re.fullmatch(r'([A-Z]+)="(.*)"', line):
            variables[assignment[1]] = assignment[2]
        elif shlex.split(line, comments=True):
            yield re.sub(r"\$(\w+)", lambda use: variables.get(use[1], use[1]), line)


def _inline_claims(code: str) -> list[Claim]:
    """Return the claims of one span of inline code. A formula or a sample of text has none."""
    if _COMMAND.match(code):
        return [Claim("command", code)]
    if _PATH.fullmatch(code):
        return [Claim("path", code)]
    if name := re.fullmatch(rf"({_NAME.pattern})(\(.*\))?", code):
        return [Claim("name", name[1])]
    # The square brackets of `evaluate run=DIR [data.test=FILE]` mark an optional word.
    words = [re.sub(r"^[\['](.*)[\]']$", r"\1", word) for word in code.split()]
    return [Claim("setting", word) for word in words if _SETTING.match(word)]

"""The code that a user's function depends on, found without running it, and its hash."""

import ast
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from lever_grpo.config import objects
from lever_grpo.core.seeds import digest
from lever_grpo.errors import UserError

_INSTALLED = tuple(sysconfig.get_paths()[kind] for kind in ("stdlib", "purelib", "platlib"))
_LOOKUPS_BY_TEXT = {"eval", "exec", "globals", "vars", "__name__", "*"}  # these may reach any name


def code_hash(source: str) -> str:
    """Return a hash of the code behind FILE.py:NAME or MODULE:NAME, with the modules it imports.

    An installed package counts by its version. Comments, layout and paths make no difference.
    """
    if source.startswith(objects.PREFIX):
        return digest(_code_of_object(objects.lookup(source), set()))[:12]
    module, _, name = source.rpartition(":")
    entry = Path(module).expanduser() if module.endswith(".py") else _own_module(module, Path())
    if entry is None:
        with suppress(metadata.PackageNotFoundError, ValueError):
            source += metadata.version(module.partition(".")[0])
        return digest(source)[:12]
    wanted, codes = [(entry, name)], []
    for path, name in wanted:  # which grows by what each of them imports
        codes.append(code_behind(path, name))
        wanted += [each for each in _imported(codes[-1], path, entry.parent) if each not in wanted]
    return digest(*codes)[:12]


def code_behind(path: Path, name: str) -> str:
    """Return the top-level statements that can affect `name`, without comments or layout.

    A plain definition, import or constant is left out unless something that is kept mentions it.
    The name `*` takes the whole file.
    """
    statements = [x for x in _parse(path).body if not _is_for_scripts_or_readers(x)]
    wanted, kept = {name}, set[ast.stmt]()
    while new := {x for x in statements if x not in kept and _is_needed(x, wanted)}:
        kept |= new
        wanted |= {x.id for part in new for x in ast.walk(part) if isinstance(x, ast.Name)}
    return "\n".join(ast.unparse(statement) for statement in statements if statement in kept)


def check_defined(path: Path, name: str) -> None:
    """Raise `UserError` if the file can't be read as Python, or can't be what defines `name`."""
    code = ast.unparse(_parse(path))
    if name not in code and "import *" not in code and "globals()" not in code:
        raise UserError(f"{path} has no function {name}.")


def _imported(code: str, path: Path, folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield the file and the name of all that a file's code imports from the user's own modules."""
    for node in ast.walk(ast.parse(code)):
        wanted, near = [], folder
        if isinstance(node, ast.Import):
            wanted = [(alias.name, "*") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            near = path.absolute().parents[node.level - 1] if node.level else folder
            wanted = [(module, alias.name) for alias in node.names]
            wanted += [(f"{module}.{alias.name}", "*") for alias in node.names]
        files = ((_own_module(module, near), name) for module, name in wanted)
        yield from ((file, name) for file, name in files if file)


def _own_module(module: str, near: Path) -> Path | None:
    """Return a module's file, unless it is a part of Python, of an installed package or of ours."""
    folders = [near, Path(), *(Path(x) for x in sys.path if not x.startswith(_INSTALLED))]
    stems = (folder.joinpath(*module.split(".")).absolute() for folder in folders)
    files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
    return None if module.startswith("lever_grpo") else next(filter(Path.is_file, files), None)


def _code_of_object(value: Any, seen: set[int]) -> object:
    """Describe a live function, class or instance by its code, and by the constants it reads.

    Lists and dicts are left out, since a function may keep a log of its calls in one.
    """
    if isinstance(value, str | int | float | re.Pattern):
        return repr(value)
    if isinstance(value, tuple):
        return [_code_of_object(item, seen) for item in value]
    if not callable(value) or id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, partial):
        return _code_of_object((value.func, value.args, *value.keywords.items()), seen)
    if inspect.ismethod(value):
        return _code_of_object((value.__func__, *vars(value.__self__).items()), seen)
    if not inspect.isfunction(value):
        members = getattr(value, "__dict__", {}) | vars(type(value))
        return _code_of_object(tuple(members.items()), seen)
    if value.__code__.co_filename.startswith(_INSTALLED):
        return [value.__qualname__, _code_of_object(getattr(value, "__wrapped__", None), seen)]
    codes = [value.__code__]
    for code in codes:  # which grows by each one's comprehensions and inner functions
        codes += filter(inspect.iscode, code.co_consts)
    read = [value.__globals__.get(name) for code in codes for name in code.co_names]
    read += [*inspect.getclosurevars(value).nonlocals.values(), value.__defaults__]
    read += [(code.co_code.hex(), code.co_names, code.co_consts) for code in codes]
    return _code_of_object(tuple(read), seen)


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"Can't load {path}: {error}.") from None


def _is_for_scripts_or_readers(statement: ast.stmt) -> bool:
    """Say whether a statement is a docstring, or the block that runs only in a script."""
    match statement:
        case ast.Expr(ast.Constant()):
            return True
        case ast.If(test, orelse=[]):
            return ast.unparse(test) == "__name__ == '__main__'"
    return False


def _is_needed(statement: ast.stmt, wanted: set[str]) -> bool:
    """Say whether a statement binds a wanted name, or may do more than bind names."""
    if wanted & _LOOKUPS_BY_TEXT:
        return True
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            # A decorator or a base class of this file's may enter it in a registry.
            hooks = [*statement.decorator_list, *getattr(statement, "bases", ())]
            used = {x.id for hook in hooks for x in ast.walk(hook) if isinstance(x, ast.Name)}
            return bool(wanted & {name, *used}) or bool(statement.decorator_list)
        case ast.Import(names) | ast.ImportFrom(names=names):
            bound = {(alias.asname or alias.name).partition(".")[0] for alias in names}
            return bool(bound & {*wanted, "*"})
        case ast.Assign([ast.Name(name)], value) if not any(
            isinstance(node, ast.Call) for node in ast.walk(value)
        ):
            return name in wanted
    return True

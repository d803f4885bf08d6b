"""Checks of the manual's claims against the code. Each raises if its claim is untrue."""

import ast
import fnmatch
import json
import pkgutil
import re
import shlex
import tomllib
import typing
from collections import defaultdict
from functools import cache

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from lever_grpo.__main__ import COMMANDS
from lever_grpo.config.files import CONF, group_options
from lever_grpo.config.parse import SCHEMAS, refuse_unused
from tests.support.commands import composed
from tests.support.manual import settings_in

ROOT = CONF.parent
_FOLDERS = (
    "benchmarks",
    "conf",
    "docs",
    "experiments",
    "lever_grpo",
    "notebooks",
    "sweeps",
    "tests",
)
_COMMAND_KEYS = ("run", "input", "output", "merge", "dtype")
# Under these the user chooses the keys, or Hydra does.
_OPEN_KEYS = ("hydra.*", "tasks.*.share", "tasks.*.weight", "chat.arguments.*")
_OPEN_KEYS += ("callbacks.*", "loggers.*")
# Inline code that belongs to another project or is a sample value, so that our source lacks it.
_FOREIGN_CODE = {
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "weights_only=True", "NA", "shift_jis"),
    *("top_k", "repetition_penalty", "accelerate", "dapo", "dr_grpo"),
    *("epsilon_high", "trainer.callback_metrics", "trainer.global_step", "trainer.should_stop"),
    *("pl_module.log", "pl_module.stage", "pl_module.policy.model", "mrope_interleaved"),
    *("pl_module.reference", "EarlyStopping", "on_before_zero_grad", "kl=strong", "data.legacy"),
}
_PLACEHOLDER = re.compile(r"\b(?:N|NAME|STAGE|KEY|DIR|FILE|FUNCTION)\b")
_FILE_NAME = re.compile(r".*\.(csv|html|jpg|jsonl?|pdf|pt|safetensors|svg)")


def _sections_in(annotation):
    """Return the config sections that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    members = () if typing.get_origin(annotation) is dict else typing.get_args(annotation)
    return [section for member in members for section in _sections_in(member)]


@cache
def schema_types():
    """Map each dotted key of the schema to its types, one for each section that declares it."""
    types, pending = defaultdict(list), [("", schema) for schema in SCHEMAS.values()]
    for prefix, section in pending:
        for name, field in section.model_fields.items():
            subsections = _sections_in(field.annotation)
            pending += [(f"{prefix}{name}.", subsection) for subsection in subsections]
            if not subsections:
                types[prefix + name].append(field.rebuild_annotation())
    return dict(types)


@cache
@cache
def _repository_paths():
    """Return the path of every file and folder from the root, with a slash after a folder's."""
    paths = [path for name in _FOLDERS for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in paths]


@cache
def _source_words():
    """Return every word in the package, its configs and pyproject.toml."""
    patterns = ("lever_grpo/**/*.py", "conf/**/*.yaml", "experiments/*", "sweeps/*", "*.toml")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return set(re.findall(r"\w+", " ".join(f"{file} {file.read_text()}" for file in files)))


def _is_valid(value, annotation):
    try:
        TypeAdapter(annotation).validate_python(value)
    except ValidationError:
        return False
    return True


def check_link(link, page):
    """Check that a relative link on `page` leads to a file, and to one of its headings."""
    file, _, anchor = link.partition("#")
    target = page.parent / (file or page.name)
    assert target.exists(), "there is no such file"
    if anchor:
        headings = re.findall("^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in anchors, "there is no such heading"


def check_setting(setting):
    """Check that `key=value` names a group and one of its options, or a key and a valid value."""
    key, _, value = setting.partition("=")
    is_added, key = key.startswith("+"), key.removeprefix("+")
    is_example = not value or _PLACEHOLDER.search(value)
    if key in group_options():
        options = {*group_options()[key]} | ({"joblib"} if key == "hydra/launcher" else set())
        assert is_example or {*value.split(",")} <= options, "the group has no such option"
    elif key in schema_types():
        values = [value] if value.startswith(("[", "{")) else value.split(",")  # of a sweep
        for text in [] if is_example else values:
            is_valid = (_is_valid(yaml.safe_load(text), kind) for kind in schema_types()[key])
            assert any(is_valid), "the schema refuses this value"
    elif not (
        is_added and key.startswith(("advantage.", "loss.", "reward."))
    ):  # a user function's keyword
        is_open = any(fnmatch.fnmatch(key, pattern) for pattern in _OPEN_KEYS)
        assert is_open or key in _COMMAND_KEYS, "there is no such setting"


def check_path(path):
    """Check that some path in the repository ends with this one, unless it has a placeholder."""
    if not _PLACEHOLDER.search(path):
        assert any(known.endswith(f"/{path}") for known in _repository_paths()), "no such path"


def check_name(name):
    """Check that a name is a setting, can be imported, or else occurs in the source."""
    sections = {key.partition(".")[0] for key in schema_types() if "." in key}
    first, dot, _ = name.partition(".")
    if _FILE_NAME.fullmatch(name):
        return
    if dot and first in sections:
        assert fnmatch.filter(schema_types(), name), "there is no such setting"
    elif first == "lever_grpo":
        pkgutil.resolve_name(name)
    else:
        words = {word for word in name.split(".") if not _PLACEHOLDER.fullmatch(word)}
        assert words <= _source_words(), "the source has no such name"


def check_python(snippet):
    """Check that a snippet compiles, and that its imports and `lever_grpo.` names resolve."""
    compile(snippet, "snippet", "exec")
    for node in ast.walk(ast.parse(snippet)):
        is_peers = isinstance(node, ast.ImportFrom) and node.module.startswith("trl")
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_peers:  # TRL is not installed
            exec(ast.unparse(node), {})
    for name in re.findall(r"\blever_grpo(?:\.\w+)+", snippet):
        pkgutil.resolve_name(name)


def check_command(line):
    """Check the make targets, extras, files, flags and settings that a shell command names."""
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), "there is no such target"
    for extra in re.findall(r"pip install .*\[(\w+)\]", line):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert extra in project["optional-dependencies"], "there is no such extra"
    for path in [word for word in words if word.partition("/")[0] in _FOLDERS]:
        assert (ROOT / path).exists(), f"there is no {path}"
        _check_flags(" ".join(words), ROOT / path)
    for setting in settings_in(line):
        check_setting(setting)
    if command := re.search(r"(?:-m lever_grpo\.|lever-grpo )([a-z]+)(.*)", " ".join(words)):
        name, arguments = command.groups()
        assert name in COMMANDS, "there is no such command"
        if name == "compare":
            _check_flags(arguments, ROOT / "lever_grpo" / "compare.py")
        elif name in ("train", "doctor"):
            _check_settings_together(settings_in(line))


def _check_flags(arguments, script):
    """Check that the script declares each `--flag` among the arguments."""
    for flag in re.findall(r" (--[\w-]+)", arguments):
        source = script.read_text()
        is_shared = flag == "--out" and "parser_with_out" in source
        assert is_shared or f'"{flag}"' in source, f"there is no flag {flag}"


def _check_settings_together(settings):
    """Check that a training command's settings compose, and that each has an effect."""
    # Of a sweep's values, as in seed=0,1,2, the first is tried.
    settings = [re.sub(r"^([^\[{']*?),.*", r"\1", setting) for setting in settings]
    settings = [text for text in settings if not re.match(r"hydra[./]|sweep=|.*=NAME$", text)]
    refuse_unused(composed(*settings), [setting.partition("=")[0] for setting in settings])


def untrue_claims(claims, page):
    """Return a line for each of a page's claims that fails its check, with the reason."""
    checks = {
        "link": lambda link: check_link(link, page),
        "setting": check_setting,
        "path": check_path,
        "name": check_name,
        "python": check_python,
        "json": json.loads,
        "command": check_command,
    }
    failures = []
    for claim in claims:
        if claim.text in _FOREIGN_CODE:
            continue
        try:
            checks[claim.kind](claim.text)
        except Exception as error:
            failures.append(f"{claim.kind} `{claim.text}`: {error!r}")
    return failures

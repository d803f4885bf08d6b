"""Imports point one way, and each large library stays where it belongs."""

import ast
import graphlib
from pathlib import Path

import pytest

import lever_grpo
from lever_grpo.__main__ import COMMANDS

ROOT = Path(lever_grpo.__file__).parent
LAYERS = """errors sandbox algorithm core runtime config data models rendering workers policies
    engine episodes tasks strategies runs diagnostics training selector recipes sweeps commands
    rewards"""
LAYERS = [*LAYERS.split(), *COMMANDS, "__main__", "__init__"]
HOMES = {
    "hydra": ("commands", "config.files", "config.targets"),
    "omegaconf": ("commands", "config"),
    "pytorch_lightning": ("training", "strategies", "runs.tracking", "runs.metrics_logger"),
    "lightning_fabric": ("strategies",),
    "wandb": ("runs.tracking",),
    "peft": ("models", "policies.language", "engine.vllm.serving"),
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): set(imported_by(path))
    for path in ROOT.rglob("*.py")
}


def package_module(name):
    """The module that holds this imported name, if it is one of ours."""
    first, *parts = name.split(".")
    prefixes = [".".join(parts[:size]) for size in range(len(parts), 0, -1)]
    modules = [
        module
        for prefix in prefixes
        for module in (prefix, f"{prefix}.__init__")
        if module in IMPORTS
    ]
    return [*modules, "__init__"][0] if first == "lever_grpo" else None


INTERNAL = {
    module: {*filter(None, map(package_module, names))} for module, names in IMPORTS.items()
}


def level(module):
    return LAYERS.index(module.split(".")[0])


def test_no_module_imports_one_that_stands_above_it():
    assert [
        (module, name)
        for module, used in INTERNAL.items()
        for name in used
        if level(name) > level(module)
    ] == []


def test_no_modules_import_each_other():
    assert len([*graphlib.TopologicalSorter(INTERNAL).static_order()]) == len(INTERNAL)


@pytest.mark.parametrize("library", HOMES)
def test_a_library_is_seen_only_where_it_belongs(library):
    users = [
        module
        for module, names in IMPORTS.items()
        if library in {name.split(".")[0] for name in names}
    ]
    assert users
    assert [module for module in users if not module.startswith(HOMES[library])] == []


def test_the_algorithm_needs_nothing_else_of_ours():
    used = {
        name for module in INTERNAL if module.startswith("algorithm") for name in INTERNAL[module]
    }
    assert {module.split(".")[0] for module in used} == {"algorithm"}

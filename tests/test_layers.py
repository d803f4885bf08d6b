"""Imports point one way."""

import re
from pathlib import Path

import pytest

import lever_grpo

ROOT = Path(lever_grpo.__file__).parent
LAYERS = ["algorithm", "config", "data", "policies", "tasks"]
LAYERS += ["runs", "diagnostics", "stages", "recipes", "commands"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_none_that_stands_above_it(layer):
    above = "|".join(LAYERS[LAYERS.index(layer) + 1 :]) or "train"
    forbidden = rf"(from|import) lever_grpo(\.| import )({above})\b"
    if LAYERS.index(layer) < LAYERS.index("runs"):
        forbidden += r"|(from|import) (pytorch_lightning|lightning_fabric)"
    assert [x for x in (ROOT / layer).rglob("*.py") if re.search(forbidden, x.read_text())] == []


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)

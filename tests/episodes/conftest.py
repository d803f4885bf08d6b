"""Tiny models with real chat templates."""

from functools import cache

import pytest

from tests.support.episodes import save_with_real_template


@pytest.fixture(scope="session")
def with_template(tmp_path_factory):
    """A function from the name of a real template to the folder of a tiny model that has it."""
    return cache(lambda name: save_with_real_template(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def qwen(with_template):
    """The folder of a tiny model with Qwen2.5's template."""
    return with_template("qwen2_5")

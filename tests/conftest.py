"""Fixtures and hooks that all tests share."""

import contextlib
import itertools
import os
import runpy
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.support import models, planted, vision
from tests.support.commands import Run, command
from tests.support.gc_tuning import freeze_live_objects
from tests.support.hub import hub_blocked
from tests.support.hydra_caches import cache_hydra_inputs
from tests.support.ranks import Pair
from tests.support.server import CopyingServer

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")
cache_hydra_inputs()
SITE = Path(__file__).parent / "support" / "site"
runpy.run_path(SITE / "sitecustomize.py")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    """Mark every test that downloads as slow too."""
    for item in items:
        if item.get_closest_marker("downloads"):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Block the Hub while test modules are imported."""
    with hub_blocked():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Block the Hub for a test that is not marked `downloads`.

    A hook also covers the setup of module and session fixtures, which a test's fixture would not.
    """
    with contextlib.nullcontext() if item.get_closest_marker("downloads") else hub_blocked():
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def cheap_garbage_collection():
    """Keep the collector from rescanning what earlier test modules have loaded."""
    freeze_live_objects()


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Hide the user's keys and cache from the tests, and run them in a temporary folder."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "OPENAI_"))]:
            patch.delenv(name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("LEVER_GRPO_CACHE", str(home / "cache"))
        patch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
        # One thread sums in a fixed order, so results are the same on any number of cores.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        patch.chdir(home)
        yield


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny random text encoder."""
    return models.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama with no chat template."""
    return models.save_causal(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    return models.save_chat(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def qwen_vl(tmp_path_factory):
    """The folder of a tiny random Qwen2.5-VL."""
    return vision.save_qwen_vl(tmp_path_factory.mktemp("qwen_vl"))


@pytest.fixture(scope="session")
def smol_vlm(tmp_path_factory):
    """The folder of a tiny random SmolVLM."""
    return vision.save_smol_vlm(tmp_path_factory.mktemp("smol_vlm"))


@pytest.fixture
def server():
    """A running OpenAI-compatible server on loopback."""
    with CopyingServer() as running:
        yield running


@pytest.fixture(scope="session")
def pair():
    """Two ranks that run commands together. They start at their first command."""
    with contextlib.closing(Pair()) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def planted_data(tmp_path_factory, encoder):
    """Overrides for the planted text task's rows and a small selector, with no reader."""
    file = planted.write_csv(tmp_path_factory.mktemp("data") / "rows.csv", planted.labelled_rows())
    sizes = ["selector.pool_size=8", "selector.width=32", "grpo.group_size=4"]
    return [f"data.train={file}", f"selector.encoder={encoder}", *sizes]


@pytest.fixture(scope="session")
def text_task(planted_data):
    """Overrides for the planted text task, with a reader that copies a label."""
    with CopyingServer() as running:
        yield [*planted_data, *running.overrides]


@pytest.fixture(scope="session")
def stored_task(tmp_path_factory):
    """Overrides for the planted Lever-Plus files."""
    return [*planted.write_lever_plus(tmp_path_factory.mktemp("stored")), "selector.width=32"]


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """A function that runs `train` in this process with some overrides, and returns the `Run`."""
    runs, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def train(*overrides, folder=None):
        folder = folder or runs / str(next(numbers))
        logger = [] if any(text.startswith("logger") for text in overrides) else ["logger=none"]
        command("train", *overrides, *logger, f"hydra.run.dir={folder}")
        return Run(folder)

    return train


@pytest.fixture
def stopped(train, tmp_path):
    """A function like `train` that first takes the finding code that must stop the run."""
    numbers = itertools.count()

    def train_until_stopped(code, *overrides):
        folder = tmp_path / f"stopped{next(numbers)}"
        with pytest.raises(SystemExit) as stop:
            train(*overrides, folder=folder)
        assert stop.value.code == 3
        assert Run(folder).summary["status"] == "stopped"
        assert [*Run(folder).findings("stop")] == [code]
        assert any(folder.glob("checkpoints/*.pt"))
        assert code in (folder / "report.html").read_text()
        return Run(folder)

    return train_until_stopped


@pytest.fixture(scope="session")
def chat_files(tmp_path_factory):
    """The folder of the planted chat task's rows and reward functions."""
    return planted.write_chat_task(tmp_path_factory.mktemp("chat_files"))


@pytest.fixture(scope="session")
def chat_task(chat_files, chat_model):
    """Overrides for a tiny chat model that is rewarded for writing certain letters.

    The reward runs in the trainer, which saves each of some hundred runs the start of a worker.
    """
    files = [
        f"data.train={chat_files}/rows.jsonl",
        f"reward.functions=[{chat_files}/own.py:letters]",
    ]
    sizes = ["data.max_val=8", "data.max_test=8", "sampling.max_new_tokens=8", "grpo.group_size=4"]
    rates = ["grpo.lr=0.01", "sft.lr=0.01", "grpo.max_steps=3"]
    model = ["experiment=custom", f"model.name={chat_model}"]
    return [*model, *files, *sizes, *rates, "execution.isolation=none"]


@pytest.fixture(scope="session")
def finished(train, text_task):
    """A finished run of the text task, which tests may read but not change."""
    return train(*text_task, "rce.epochs=2", "rce.lr=1e-3", "grpo.lr=3e-3", "grpo.epochs=10")

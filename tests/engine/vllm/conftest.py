"""A tiny model, a server that holds it, and a task to train it on."""

import pytest

from tests.support import models
from tests.support.vllm.servers import Proxy, running_server, with_wider_heads


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """The folder of a tiny chat model that vLLM can run."""
    return with_wider_heads(models.save_chat(tmp_path_factory.mktemp("served")))


@pytest.fixture(scope="session")
def server_url(served_model, tmp_path_factory):
    """The address of the server that most tests share, one after another."""
    with running_server(served_model, tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture
def proxy(server_url):
    """A proxy before that server."""
    with Proxy(server_url) as running:
        yield running


@pytest.fixture(scope="session")
def task(chat_task, chat_files, served_model):
    """Overrides for rewarding the tiny model for even tokens."""
    return [
        *chat_task,
        f"model.name={served_model}",
        f"reward.functions=[{chat_files}/own.py:even]",
    ]

"""A secret is stored nowhere, a key goes only to its own service, and text stays text."""

import os
import string
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lever_grpo import UserError
from lever_grpo.models.endpoint import Endpoint
from lever_grpo.runs.settings_file import config_to_dict
from lever_grpo.runtime import console, secrets
from tests.support.commands import command, composed

SECRET = st.text(string.ascii_letters + string.digits + "-_", min_size=9, max_size=30).map(
    "Z9{}".format
)
CODE = """
import os
from pytorch_lightning import Callback

class Notifier(Callback):
    def __init__(self, api_key, url):
        assert api_key == os.environ["PLANTED"] and os.environ["SERVICE_TOKEN"] in url

class Failing:
    def reset(self):
        pass

    def on_reply(self, messages):
        return f"The service refused {os.environ['SERVICE_TOKEN']}." if len(messages) < 3 else None

def logged(completion_ids, log_extra):
    log_extra("request", [os.environ["SERVICE_TOKEN"]] * len(completion_ids))
    return [ids[0] % 2 for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@given(secret=SECRET)
@pytest.mark.parametrize(
    ("key", "form"),
    [
        ("judge.base_url", "https://me:{}@localhost/v1"),
        ("judge.base_url", "https://localhost/v1?api_key={}"),
        ("callbacks.notify.password", "{}"),
        ("sampler.arguments", "--api-key={}"),
    ],
)
def test_a_setting_keeps_a_reference_in_a_secrets_place(key, form, secret):
    stored = secrets.concealed(key, form.format(secret))
    assert secret not in stored
    assert secrets.revealed(stored) == form.format(secret)


@pytest.mark.slow
@settings(max_examples=2, phases=[Phase.generate])
@given(typed=SECRET, in_variable=SECRET.map("{}x".format))
def test_a_planted_secret_is_in_no_file_of_a_run_a_sweep_or_an_export(
    chat_task, chat_files, tmp_path_factory, typed, in_variable
):
    code, out = tmp_path_factory.mktemp("code") / "own.py", tmp_path_factory.mktemp("out")
    code.write_text(CODE)
    os.environ.update(PLANTED=typed, SERVICE_TOKEN=in_variable)
    line = [
        *(*chat_task, "grpo.max_steps=1", "data.max_val=2", "data.max_test=2"),
        *("sampling.stop=[a,e,o,i,t,s,n,r]", "sampling.max_new_tokens=99", "logger=wandb"),
        *(f"reward.functions=[{code}:logged]", f"environment.factory={code}:Failing"),
        f"+callbacks.notify._target_={code}:Notifier",
        f"+callbacks.notify.api_key={typed}",
        "+callbacks.notify.url='http://localhost/${oc.env:SERVICE_TOKEN}'",
    ]
    command("train", *line, f"hydra.run.dir={out}/run")
    command("train", "--multirun", *line, "seed=1", f"hydra.sweep.dir={out}/sweep")
    command("export", f"run={out}/run", f"output={out}/export")
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert b"refused [secret]" in files[out / "run" / "completions.jsonl"]
    assert any(path.suffix == ".wandb" for path in files)
    planted = typed.encode(), in_variable.encode()
    assert [path for path in files if any(secret in files[path] for secret in planted)] == []
    for name in ("lever_grpo.yaml", "README.md"):
        assert str(chat_files).encode() not in files[out / "export" / name]


def test_a_missing_secret_is_asked_for_by_its_variable():
    config = composed("+callbacks.a._target_=a.B", "+callbacks.a.api_key=hunter2hunter2")
    stored = config_to_dict(config)["callbacks"]
    [variable] = secrets.variables_in(stored)
    del os.environ[variable]
    with pytest.raises(UserError, match=f"Set the environment variable {variable}"):
        secrets.revealed(stored)


@pytest.mark.parametrize(("variable", "sent"), [("null", "none"), ("OWN", "own key")])
def test_openais_key_is_not_sent_to_another_server(server, variable, sent):
    os.environ.update(OPENAI_API_KEY="sk-for-openai-alone", OWN="own key")
    config = composed(*server.overrides, f"model.api_key_env={variable}")
    Endpoint(config.model, "reader").complete("Label:")
    [request] = server.requests
    assert (request["authorization"], request["repetition_penalty"]) == (f"Bearer {sent}", 1)


def test_the_terminal_gets_escapes_as_text(capsys):
    text = "a\x1b]0;title\x07\x9b2J"
    console.warn(text)
    console.show_table([["name"], [text]])
    assert "".join(capsys.readouterr()).count(r"a\x1b]0;title\x07\x9b2J") == 2

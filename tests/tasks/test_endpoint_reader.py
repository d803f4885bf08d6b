import json
import time

import pytest

from lever_grpo import UserError
from lever_grpo.config.schema import EndpointModel
from lever_grpo.tasks.selection.readers.cached import CachedReader
from lever_grpo.tasks.selection.readers.endpoint import EndpointReader
from lever_grpo.tasks.selection.readers.protocol import Reading, Request

REQUESTS = [Request(f"a\nLabel: x\nb\nLabel: y\nrow {i}\nLabel:", (" y",)) for i in range(3)]


@pytest.fixture
def read(server, tmp_path):
    def read(requests=REQUESTS, with_probability=False, **changes):
        settings = {"kind": "endpoint", "name": "copier", "base_url": server.url, "retries": 2}
        settings |= {
            "api": "completions",
            "api_key_env": "TEST_KEY",
            "concurrency": 2,
            "timeout": 9,
        }
        reader = EndpointReader(EndpointModel(**settings | changes), 4, with_probability)
        return CachedReader(reader, tmp_path).read(requests)

    return read


def test_the_probability_is_summed_over_the_answers_tokens(read):
    [reading] = read([Request(REQUESTS[0].prompt, (" y", " z"))], with_probability=True)
    assert (reading.text, reading.probability) == ("y", pytest.approx(0.65 + 0.05))


def test_a_chat_endpoint_answers_but_cannot_score(read):
    assert read(api="chat") == [Reading("y", None)] * 3
    with pytest.raises(UserError, match="chat endpoint can't score"):
        read(with_probability=True, api="chat")


def test_a_server_that_does_not_echo_cannot_score(read, server):
    server.echoes = False
    with pytest.raises(UserError, match="does not echo log-probs"):
        read(with_probability=True)


def test_a_busy_server_is_asked_again(read, server):
    errors = iter([(429, "{}"), (500, "{}")])
    server.interfere = lambda _: next(errors, None)
    assert read() == [Reading("y", None)] * 3


@pytest.mark.parametrize("fault", [(500, "{}"), (200, "not JSON"), (200, "{}"), "slow"])
def test_a_failed_prompt_is_not_scored_and_not_cached(read, server, fault):
    def interfere(request):
        if "row 1" in request["prompt"]:
            return time.sleep(3) if fault == "slow" else fault
        return None

    server.interfere = interfere
    assert read(retries=0, timeout=1.5) == [Reading("y", None), None, Reading("y", None)]
    server.interfere, server.requests = lambda _: None, []
    assert read() == [Reading("y", None)] * 3
    assert len(server.requests) == 1


def test_a_refused_key_stops_the_run_and_is_not_shown(read, server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sk-secret")
    server.interfere = lambda request: (
        401,
        json.dumps({"error": {"message": request["authorization"]}}),
    )
    with pytest.raises(UserError, match=r"keeps failing.*401.*\[key\]"):
        read()
    assert server.requests[0]["authorization"] == "Bearer sk-secret"

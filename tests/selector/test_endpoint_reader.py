import json
import math
import time
from itertools import accumulate

import pytest

from lever_grpo import UserError
from lever_grpo.config.schema import EndpointModel
from lever_grpo.core.seeds import digest
from lever_grpo.data.cache import DiskCache
from lever_grpo.selector.readers.cached import CachedReader
from lever_grpo.selector.readers.endpoint import EndpointReader
from lever_grpo.selector.readers.protocol import Reading, Request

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


def vllm_offsets(tokens):
    return [0, *accumulate(map(len, tokens[:-1]))]


@pytest.mark.parametrize("offsets", [vllm_offsets, lambda tokens: [-1] * len(tokens)])
@pytest.mark.parametrize("generated", [["!"], []])
@pytest.mark.parametrize(
    ("answer", "answer_tokens"),
    [
        (" yes", [" yes"]),
        (" not sure", [" not", " su", "re"]),
        (" not sure", ["not", "sure"]),  # SentencePiece's, decoded one by one
        (" 猫", ["", " 猫"]),  # a character that is split between two tokens
        (" 猫", [" \ufffd", "\ufffd", "\ufffd"]),
    ],
)
def test_the_answers_tokens_are_counted_from_the_end(
    read, server, offsets, generated, answer, answer_tokens
):
    def echo(request):
        own = answer_tokens if request["prompt"].endswith(answer) else []
        tokens = ["<|begin_of_text|>", "Label", ":", *own, *generated]
        values = [None, -1.0, -2.0, *(math.log(0.9) / len(own) for _ in own)]
        logprobs = {"tokens": tokens, "text_offset": offsets(tokens)}
        logprobs["token_logprobs"] = values + [-3.0] * len(generated)
        choice = {"text": request["prompt"] + "".join(generated), "logprobs": logprobs}
        usage = {"completion_tokens": len(generated)}
        return 200, json.dumps({"choices": [choice], "usage": usage})

    server.interfere = lambda request: echo(request) if request.get("echo") else None
    [reading] = read([Request("Label:", (answer,))], with_probability=True)
    assert reading.probability == pytest.approx(0.9)


def test_what_the_first_release_cached_is_not_reused(read, server, tmp_path):
    identity = {"name": "copier", "base_url": server.url, "api": "completions"}
    identity |= {"max_new_tokens": 4, "with_probability": True}
    key = digest(digest(identity), REQUESTS[0].prompt, REQUESTS[0].answers)
    DiskCache(tmp_path, "readings").put({key: b'{"text": "y", "probability": 0.25}'})
    assert read(REQUESTS[:1], with_probability=True)[0].probability == pytest.approx(0.65)


@pytest.mark.parametrize(
    ("content", "finish_reason", "expected"),
    [
        (None, "stop", None),
        ("", "length", None),
        ("<think>\nIt may be", "length", None),
        ("<think>x?</think>\n", "length", None),
        ("<think>x?</think>\n\nz", "stop", Reading("z", None)),
        ("z or else", "length", Reading("z or else", None)),
    ],
)
def test_only_an_answer_is_cached(read, server, content, finish_reason, expected):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    server.interfere = lambda _: (200, json.dumps({"choices": [choice]}))
    assert read(REQUESTS[:1], api="chat") == [expected]
    server.interfere = lambda _: None
    assert read(REQUESTS[:1], api="chat") == [expected or Reading("y", None)]


def test_options_that_a_reasoning_model_refuses_are_left_out(read, server):
    def refuse(request):
        for option in request.keys() & {"max_tokens", "temperature"}:
            return 400, json.dumps({"error": {"message": f"Unsupported parameter: '{option}'"}})
        return None

    server.interfere = refuse
    assert read(api="chat", concurrency=1) == [Reading("y", None)] * 3
    assert len(server.requests) == 2 + 3


def test_a_prompt_that_is_too_long_does_not_lift_the_limit_of_tokens(read, server):
    error = json.dumps({"error": {"message": "'max_tokens' is too large for this prompt"}})
    server.interfere = lambda request: (400, error) if "row 0" in str(request) else None
    assert read(api="chat") == [None, Reading("y", None), Reading("y", None)]
    assert [request["max_tokens"] for request in server.requests] == [4] * 3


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

"""Most rows of a large file are tokenised on first use, yet a bad row is named at the start."""

from unittest import mock

import pytest

from lever_grpo import UserError
from lever_grpo.data.chat.conversations import chat_row, user_turn
from lever_grpo.episodes.examples import build_examples
from lever_grpo.recipes.model_source import ModelSource
from lever_grpo.tasks.chat.targets import target_groups
from tests.support.commands import composed, data_settings
from tests.support.models import CHAT_TEMPLATE

LIMIT = 100
ROWS = [chat_row(user_turn(f"get {n}"), f"yes {n}") for n in range(20)]


@pytest.fixture
def renderer(chat_model, monkeypatch):
    monkeypatch.setattr("lever_grpo.episodes.examples.EAGER_ROWS", 2)
    return ModelSource(composed("experiment=custom", f"model.name={chat_model}"), None).renderer


def test_late_tokens_are_those_that_rendering_at_once_gives(renderer):
    with mock.patch.object(renderer, "encode_prompt", wraps=renderer.encode_prompt) as render:
        examples = build_examples(ROWS, renderer, LIMIT, data_settings())
        groups = target_groups(examples, None, renderer, 2 * LIMIT, skip=False)
    assert render.call_count == 2
    for number, (row, example, group) in enumerate(zip(ROWS, examples, groups, strict=True)):
        assert (example.id, example.tokens) == (number, renderer.encode_prompt(row.prompt))
        assert example.length <= example.length_bound
        assert group.rollouts[0].actions == renderer.encode_completion(row.prompt, row.completion)


@pytest.mark.parametrize(
    ("condition", "prompt", "expected"),
    [
        ("false", user_turn("€" * 40), "the limit is 100"),
        ("false", user_turn("") * 30, "the limit is 100"),
        ("messages[0].role == 'tool'", [{"role": "tool", "content": "a"}], "refuses it"),
        ("messages[0].name", [{"role": "user", "content": "a", "name": "b"}], "refuses it"),
        ("'bad' in messages[0].content", user_turn("bad"), "refuses it"),
    ],
)
def test_a_bad_prompt_at_the_end_is_named_at_once(renderer, condition, prompt, expected):
    check = f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    renderer.tokenizer.chat_template = check + CHAT_TEMPLATE
    with pytest.raises(UserError, match=f"the last: .*{expected}"):
        build_examples(
            [*ROWS, chat_row(prompt, where="the last")], renderer, LIMIT, data_settings()
        )


def test_a_long_target_at_the_end_is_named_at_once(renderer):
    rows = [*ROWS, chat_row(user_turn("get"), "€" * 40, where="the last")]
    examples = build_examples(rows, renderer, LIMIT, data_settings())
    with pytest.raises(UserError, match=r"the last: .*the limit is 100"):
        target_groups(examples, None, renderer, LIMIT, skip=False)

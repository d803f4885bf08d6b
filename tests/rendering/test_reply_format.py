"""SFT targets and decoded replies, under small templates with the habits of real ones."""

from datetime import date

import pytest

from benchmarks import trl_templates
from benchmarks.trl_templates import make_renderer
from lever_grpo.episodes.rewards.combined import strip_thinking
from lever_grpo.rendering.renderer import Renderer

TURN = [{"role": "user", "content": "q"}]
THINKS = "<think>hm</think>yes"


def template(reply, opening="", end="<|eot|>"):
    """Return a template that writes `reply` for an answer, and `opening` when it asks for one."""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
        f"{reply}{end}{{% else %}}:{{{{ m.content }}}}<|end|>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant{opening}{{% endif %}}"
    )


def if_thought(before, after):
    return f"{{% if m.thinking %}}{before}{{{{ m.thinking }}}}{after}{{% endif %}}"


THINK_BLOCK = ":<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
TEMPLATES = {
    "plain": template(":{{ m.content | trim }}", ":"),
    "header": template("[reply]{{ m.content }}[done]"),
    "empty thought": template(THINK_BLOCK, ":"),  # Qwen3
    "open thought": template(THINK_BLOCK, ":<think>\n"),  # Qwen3.5
    "dropped thought": template(":{{ m.content.split('</think>')[-1] }}", ":<think>\n"),  # R1
    "lone close": template(":</think>\n{{ m.content }}", ":<think>"),  # DeepSeek-V3.1
    "channels": template(if_thought(ANALYSIS, NEXT) + FINAL + "{{ m.content }}"),  # gpt-oss
    "own tags": template(if_thought("[THINK]", "[/THINK]") + "{{ m.content }}"),  # Mistral
    "two ends": template(if_thought("<|t|>", "<|end|>") + "{{ m.content }}<|end|>"),
    "no end": template(":{{ m.content }}", ":", end=""),  # GLM
}


@pytest.mark.parametrize(
    ("name", "completion", "target", "read"),
    [
        ("plain", " yes\n", "yes<|eot|>", "yes"),
        ("plain", THINKS, f"{THINKS}<|eot|>", THINKS),
        ("header", "yes", "[reply]yes[done]<|eot|>", "yes"),
        ("empty thought", "yes", "<think>\n\n</think>\n\nyes<|eot|>", None),
        ("empty thought", THINKS, "<think>\nhm\n</think>\n\nyes<|eot|>", None),
        ("open thought", "yes", "\n</think>\n\nyes<|eot|>", None),
        ("open thought", "hm</think>yes", "hm\n</think>\n\nyes<|eot|>", None),
        ("dropped thought", "yes", "\n</think>\n\nyes<|eot|>", None),
        ("dropped thought", THINKS, "hm</think>yes<|eot|>", None),
        ("lone close", "yes", "</think>\nyes<|eot|>", None),
        ("channels", "yes", f"{FINAL}yes<|eot|>", "yes"),
        ("channels", THINKS, f"{ANALYSIS}hm{NEXT}{FINAL}yes<|eot|>", THINKS),
        ("own tags", THINKS, "[THINK]hm[/THINK]yes<|eot|>", THINKS),
        ("two ends", THINKS, "<|t|>hm<|end|>yes<|end|><|eot|>", THINKS),
        ("no end", "yes", "yes<|start|>", "yes"),
    ],
)
def test_a_target_is_the_answered_turn_and_reads_back_as_its_answer(name, completion, target, read):
    renderer = make_renderer(TEMPLATES[name], {})
    tokens = renderer.encode_completion(TURN, completion)
    text = renderer.decode_completion(tokens)
    assert (renderer.decode(tokens), text) == (target, read or target.removesuffix("<|eot|>"))
    in_thought = renderer.ends_in_think_tag(renderer.encode_prompt(TURN))
    assert strip_thinking([text], [in_thought]) == ["yes"]
    assert [token for token in tokens if token in renderer.end_ids] == [tokens[-1]]
    assert len(tokens) <= renderer.completion_bound(completion)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (f"{ANALYSIS}Maybe 9.{NEXT}{FINAL}7<|eot|>", "<think>Maybe 9.</think>7"),
        (f"{ANALYSIS}Maybe 9.", "<think>Maybe 9."),  # cut off, so there is no answer
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}"),
    ],
)
def test_channels_reach_the_rewards_as_think_tags(written, read):
    renderer = make_renderer(TEMPLATES["channels"], {})
    tokens = renderer.tokenizer(written, add_special_tokens=False).input_ids
    assert renderer.decode_completion(tokens) == read


def test_text_and_an_open_reply_are_only_continued():
    renderer = make_renderer(TEMPLATES["header"], {})
    begun = [*TURN, {"role": "assistant", "content": "I say"}]
    targets = [
        renderer.decode(renderer.encode_completion(prompt, " yes\n"))
        for prompt in (begun, "Say", "Close it with </think>. <think>")
    ]
    assert targets == [" yes\n<|eot|>", " yes\n</s>", "</think>yes\n</s>"]


def test_a_prerendered_prompt_gets_the_header_too():
    chat = make_renderer(TEMPLATES["channels"], {})
    renderer = Renderer(chat.tokenizer, chat.settings.model_copy(update={"prerendered": True}), [])
    text = chat.decode(chat.encode_prompt(TURN))
    assert renderer.encode_completion(text, "yes") == chat.encode_completion(TURN, "yes")


def test_a_header_is_no_difference_between_a_prompt_and_its_history():
    header, dropped = (make_renderer(TEMPLATES[name], {}) for name in ("header", "dropped thought"))
    assert header.encode_as_history(TURN) == header.encode_prompt(TURN)
    assert dropped.encode_as_history(TURN) != dropped.encode_prompt(TURN)


def test_the_template_sees_the_given_day():
    clock = "{% if strftime_now is defined %}{{ 'On ' + strftime_now('%d %b %Y') }}{% endif %}"
    free = make_renderer(clock + TEMPLATES["plain"], {})
    renderer = Renderer(free.tokenizer, free.settings, [], today=date(2001, 2, 3))
    assert renderer.decode(renderer.encode_prompt(TURN)).startswith("On 03 Feb 2001<|start|>")


def test_the_benchmark_tells_a_right_target_from_a_wrong_one(monkeypatch):
    assert set(trl_templates.outcomes(TEMPLATES["channels"])) == {"exact"}
    assert set(trl_templates.outcomes(TEMPLATES["dropped thought"])) == {"adapted"}
    encode = Renderer.encode_completion
    monkeypatch.setattr(Renderer, "encode_completion", lambda self, _, text: encode(self, "", text))
    assert set(trl_templates.outcomes(TEMPLATES["channels"])) == {"wrong"}

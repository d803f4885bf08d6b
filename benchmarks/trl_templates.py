"""Our SFT targets against every chat template that TRL ships. Needs `pip install trl`.

    python -m benchmarks.trl_templates

Each template is put on a byte tokenizer, in which the tags that it writes are special tokens. It is
tried with thinking on, off and unset, after a short and a long prompt, on a reply with a thought
and one without. The reference is `transformers`' own rendering of the answered conversation.
"""

import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lever_grpo.config.language import Chat
from lever_grpo.episodes.rewards.combined import full_texts, strip_thinking
from lever_grpo.rendering.renderer import Renderer
from tests.support.models import byte_tokenizer

Messages = list[dict[str, Any]]

THOUGHT, ANSWER, DAY = "Maybe 9.", "It is 7.", date(2001, 2, 3)
TURNS = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "3 + 4?")]
LONG = [{"role": role, "content": content} for role, content in TURNS]
THINKING = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
TAG = re.compile(r"<[|｜]?/?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]")  # noqa: RUF001
OUTCOMES = {
    "exact": "prompt and target are the template's answered conversation, up to its end token",
    "adapted": "the template has no such turn after its generation prompt, and ours reads back",
    "refused": "the template itself refuses the prompt",
    "wrong": "wrong",
}


def make_renderer(template: str, arguments: dict[str, bool]) -> Renderer:
    """Return a renderer with this template, whose tags are special tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": sorted({*TAG.findall(template)})})
    tokenizer.chat_template = template
    defaults = dict.fromkeys(("template", "system", "max_prompt_tokens"))
    settings = Chat(wrap_text=False, prerendered=False, arguments=arguments, **defaults)
    return Renderer(tokenizer, settings, [])


def reference(renderer: Renderer, messages: Messages) -> str:
    """Return `transformers`' text for the messages, given as strings or else as typed parts."""
    typed = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    options = {"add_generation_prompt": messages[-1]["role"] == "user", "tokenize": False}
    for form in (messages, typed):
        try:
            text = renderer.tokenizer.apply_chat_template(
                form, **options, **renderer.settings.arguments
            )
        except (TemplateError, TypeError):
            continue
        if messages[-1]["content"] in text:
            return text
    return ""


def outcome(renderer: Renderer, prompt: Messages, has_thought: bool) -> str:
    """Return which of `OUTCOMES` the target for one reply has."""
    if not (opening := reference(renderer, prompt)):
        return "refused"
    completion = f"<think>{THOUGHT}</think>{ANSWER}" if has_thought else ANSWER
    tokens, target = renderer.encode_prompt(prompt), renderer.encode_completion(prompt, completion)
    texts, in_thought = [renderer.decode_completion(target)], [renderer.ends_in_think_tag(tokens)]
    thought = rf"<think>\s*{THOUGHT * has_thought}\s*</think>"
    is_sound = (
        renderer.decode(tokens) == opening
        and strip_thinking(texts, in_thought) == [ANSWER]
        and (not has_thought or re.search(thought, full_texts(texts, in_thought)[0]))
        and [token for token in target if token in renderer.end_ids] == [target[-1]]
    )
    if not is_sound:
        return "wrong"
    replies = [{"content": completion}]
    if has_thought:
        replies.insert(0, {"content": ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT})
    for reply in replies:
        whole = reference(renderer, [*prompt, {"role": "assistant", **reply}])
        if whole.startswith(opening) and _is_usable(whole, opening, has_thought):
            ours, end = renderer.decode(tokens + target[:-1]), renderer.decode(target[-1:])
            # GLM's turn has no end of its own, and lasts until the next one's header.
            return "exact" if whole == ours or whole.startswith(ours + end) else "wrong"
    return "adapted"


def _is_usable(whole: str, opening: str, has_thought: bool) -> bool:
    """Return whether an answered conversation has the reply's thought, and closes it just once."""
    turn = opening.rpartition(LONG[-1]["content"])[2] + whole.removeprefix(opening)
    is_nested = turn.count("<think>") > 1
    is_open = turn.rfind("<think>") > turn.rfind("</think>")
    return has_thought == (THOUGHT in turn) and not (is_nested or is_open)


def outcomes(template: str) -> Iterator[str]:
    """Yield the outcome of each trial of one template."""
    for arguments in THINKING:
        renderer = make_renderer(template, arguments)
        for prompt, has_thought in itertools.product((LONG[-1:], LONG), (False, True)):
            yield outcome(renderer, prompt, has_thought)


def shows_date(template: str) -> tuple[bool, bool]:
    """Return whether a prompt has the real year as it stands, and whether it has when pinned."""
    free = make_renderer(template, {})
    pinned = Renderer(free.tokenizer, free.settings, [], today=DAY)
    real, fixed = (
        renderer.decode(renderer.encode_prompt(LONG[-1:])) for renderer in (free, pinned)
    )
    year = str(date.today().year)
    return real != fixed, year in fixed and year not in template


def main() -> None:
    """Try every template, and exit with an error if any target is wrong or any date moves."""
    trl = distribution("trl")
    files = sorted(Path(str(trl.locate_file("trl/chat_templates"))).glob("*.jinja"))
    templates = {file.stem: file.read_text() for file in files}
    counts, names = Counter[str](), defaultdict(set)
    for name, template in templates.items():
        for result in outcomes(template):
            counts[result] += 1
            names[result].add(name)
    print(f"TRL {trl.version} has {len(templates)} templates.\n")
    print("| outcome | trials | templates with any |\n|---|---|---|")
    for result, meaning in OUTCOMES.items():
        print(f"| {meaning} | {counts[result]:,} | {len(names[result])} |")
    dates = {name: shows_date(text) for name, text in templates.items() if "strftime_now" in text}
    moving = [name for name, (_, moves) in dates.items() if moves]
    dated = sum(is_dated for is_dated, _ in dates.values())
    print(f"\n{dated} templates write the date. In {len(moving)} it follows the clock when pinned.")
    if failed := sorted({*names["wrong"], *moving}):
        sys.exit(f"Wrong: {', '.join(failed)}")


if __name__ == "__main__":
    main()

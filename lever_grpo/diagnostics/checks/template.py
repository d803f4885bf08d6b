"""The check that a model is prompted in GRPO as it was in the SFT that it starts from."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from lever_grpo.config.language import Chat, LanguageConfig
from lever_grpo.diagnostics.evidence import Probe
from lever_grpo.diagnostics.finding import Finding, Findings
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.errors import UserError
from lever_grpo.models.loading import locate
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.rendering.chat_template import load_template
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Tokens
from lever_grpo.runs.settings_file import stored_settings

_TOKENS_SHOWN = 8


def template_mismatch(probe: Probe) -> Findings:
    """Report each way in which earlier training may have rendered a prompt to other tokens."""
    assert isinstance(probe.policy, LanguagePolicy)
    assert isinstance(probe.config, LanguageConfig)
    renderer, example = probe.policy.renderer, probe.examples[0]
    for where, tokens, cause, action in _other_renderings(probe.config, renderer, example):
        if tokens != example.tokens:
            pairs = zip(tokens, example.tokens, strict=False)
            start = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
            span = slice(start, start + _TOKENS_SHOWN)
            here, there = renderer.decode(example.tokens[span]), renderer.decode(tokens[span])
            readings = f"{here!r} here, and {there!r} {where}"
            evidence = f"From token {start} on, a prompt reads {readings}."
            yield Finding("template_mismatch", "warn", evidence, cause, action, topic=where)


def _other_renderings(
    config: LanguageConfig, renderer: Renderer, example: PromptExample
) -> Iterator[tuple[str, Tokens, str, str]]:
    """Yield each other place that renders the prompt, its tokens there, a cause and an action."""
    if config.init_from is None:
        return
    if stored := stored_settings(config.init_from):
        yield (
            f"in {config.init_from}",
            _render_with(renderer, Chat(**stored["chat"]), example),
            "The weights were trained on prompts of another form.",
            f"Use that run's chat settings: {stored['chat']}",
        )
    base, adapter = locate(config, config.init_from, quiet=True)
    has_tokenizer = adapter is not None and Path(adapter, "tokenizer_config.json").is_file()
    trained = str(adapter) if has_tokenizer else base
    is_supplied = config.chat.template or (stored and stored["chat"]["template"])
    if config.chat.template and (tokens := _render_as(trained, config, renderer, example)):
        yield (
            f"under the template of {trained}",
            tokens,
            "The weights were trained on another chat template than the one in chat.template.",
            "Leave chat.template out to keep theirs.",
        )
    if adapter and not is_supplied and (tokens := _render_as(base, config, renderer, example)):
        yield (
            f"under the template of {base}",
            tokens,
            "The adapter was trained on another chat template than its model's. This run keeps "
            "the adapter's.",
            "Serve the export with its own tokenizer. To use the model's template instead, repeat "
            "the SFT with it.",
        )
    if adapter is not None and not Path(adapter, "lever_grpo.yaml").exists():
        is_plain = not (example.media or example.row.tools)
        whole = renderer.encode_as_history(example.row.prompt) if is_plain else None
        yield (
            "in a whole conversation",
            whole or example.tokens,
            "Most SFT trainers render whole conversations, so the adapter has seen that form.",
            "Make the two agree through chat.arguments, such as enable_thinking=false.",
        )


def _render_as(
    model: str, config: LanguageConfig, renderer: Renderer, example: PromptExample
) -> Tokens:
    """Render an example's prompt with a model's chat template. It has no tokens without one."""
    template = load_template(model, bool(renderer.processor), config.model.trust_remote_code)
    if template is None:
        return ()
    arguments = config.chat.arguments | {"chat_template": template}
    return _render_with(renderer, config.chat.model_copy(update={"arguments": arguments}), example)


def _render_with(renderer: Renderer, settings: Chat, example: PromptExample) -> Tokens:
    """Render an example's prompt under other chat settings. It has no tokens if that fails."""
    try:
        other = Renderer(
            renderer.tokenizer, settings, renderer.end_ids, renderer.processor, renderer.today
        )
        return other.render(example.row.prompt, example.media, example.row.tools).tokens
    except (ValueError, UserError):
        return ()

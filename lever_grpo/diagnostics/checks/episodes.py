"""Checks of episodes: what is in their loss, whether their tools are shown, and how calls go."""

from collections import Counter

from lever_grpo.core.episodes import ToolCall
from lever_grpo.data.chat.tools import tool_names
from lever_grpo.diagnostics.evidence import Probe, Window
from lever_grpo.diagnostics.finding import REPORT_IT, Finding, Findings, Withdrawal
from lever_grpo.episodes.multi_turn import MultiTurnRunner
from lever_grpo.policies.language.policy import LanguagePolicy

_ENOUGH_CALLS = 8
_USE_OURS = "Set chat.template to one that has tools, such as chatml_tools."


def observation_in_loss(probe: Probe) -> Findings:
    """Report a rollout whose loss mask covers tokens that its environment wrote."""
    for rollout in probe.flat_rollouts:
        spans = rollout.episode.observations if rollout.episode else ()
        if count := sum(sum(rollout.loss_mask[span.start : span.stop]) for span in spans):
            yield Finding(
                "observation_in_loss",
                "stop",
                f"The loss covers {count} tokens of an episode's observations.",
                "The policy would be trained to write what its tools return.",
                REPORT_IT,
            )


def tools_ignored(probe: Probe) -> Findings:
    """Report a chat template that leaves out the tools, or whose calls can't be parsed."""
    assert isinstance(probe.policy, LanguagePolicy)
    if not (example := next((x for x in probe.task.train if x.row.tools), None)):
        return
    text, runner = probe.policy.renderer.decode(example.tokens), probe.runner
    if missing := [name for name in tool_names(example.row.tools) if name not in text]:
        yield Finding(
            "tools_ignored",
            "warn",
            f"The prompt of {example.row.where} does not mention {', '.join(missing[:5])}.",
            "The chat template ignores tools, so the policy can't know what it may call.",
            _USE_OURS,
        )
    elif isinstance(runner, MultiTurnRunner) and not runner.rules.parser.reads_template_calls:
        yield Finding(
            "unparsed_calls",
            "warn",
            "A call that the chat template itself has written is not parsed back.",
            "Its format is not a known one, and the tokenizer has no response template for it.",
            f"Save the tokenizer with a response_template. Or else: {_USE_OURS}",
            topic="template",
        )


def tool_failures(window: Window) -> Findings:
    """Report each tool that failed on all of the well-formed calls to it."""
    calls = [call for call in _calls(window) if call.outcome != "invalid"]
    for name, count in Counter(call.name for call in calls).items():
        errors = [call.error for call in calls if call.name == name and call.outcome == "failed"]
        if len(errors) < count:
            yield Withdrawal("tool_failures", f"A call to {name} has worked by now.", name)
        elif count >= _ENOUGH_CALLS:
            yield Finding(
                "tool_failures",
                "warn",
                f"All {count:,} calls to {name} in {window} failed. The last {errors[-1]}.",
                "The policy reads only errors from it, and will learn not to call it.",
                "Call the tool yourself with the arguments in completions.jsonl.",
                topic=name,
            )


def unparsed_calls(window: Window) -> Findings:
    """Report that the policy has tools, and that none of its turns holds a well-formed call."""
    if not isinstance(runner := window.runner, MultiTurnRunner):
        return
    calls = _calls(window)
    if any(call.outcome != "invalid" for call in calls):
        yield Withdrawal("unparsed_calls", "A call has been well-formed by now.")
    elif window.can_warn and any(each.tools for each in runner.toolbox.factories.values()):
        evidence = f"No tool call was found in {window}."
        if calls:
            commonest = Counter(call.error for call in calls).most_common(1)[0][0]
            evidence = f"All {len(calls):,} calls in {window} were refused, most as: {commonest}."
        yield Finding(
            "unparsed_calls",
            "warn",
            evidence,
            "The policy does not write calls as its chat template does, so no tool ever runs.",
            "Read completions.jsonl. Start with SFT on conversations that show a call, or from a "
            "model that was trained to make them.",
        )


def _calls(window: Window) -> list[ToolCall]:
    return [ToolCall._make(call) for group in window.groups for call in group.calls]

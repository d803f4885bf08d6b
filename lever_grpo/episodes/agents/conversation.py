"""All of one agent's requests, as the tokens of one rollout.

A request that extends an earlier one and its reply gets only its new tokens appended. Any other, as
after a summary or for a sub-agent, begins another sequence.
"""

import json
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from lever_grpo.core.episodes import Episode
from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import Message, text_of
from lever_grpo.episodes.agents.chat_api import ApiError, ChatReply, ChatRequest
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.ongoing import EpisodeRules, as_message
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.transcript import Transcript
from lever_grpo.runtime import secrets


class _Turn(NamedTuple):
    """A request that was answered."""

    outline: list[object]  # of its tools, its messages and its reply
    context: Context  # up to the reply's last token


class Conversation:
    """One agent's rollout. Each request takes `prompt_for`, and then `add_reply`."""

    def __init__(self, rules: EpisodeRules, example: PromptExample) -> None:
        self.rules = rules
        self.example = example
        self.turns: list[_Turn] = []
        self.is_full = False  # whether a request was refused for a limit of the run's
        self._transcript = Transcript(Context.of(example, example.length), is_examples_prompt=True)
        self._prompt: list[Message] = []
        self._messages: list[Message] = []
        self._is_cut_off = False

    def prompt_for(self, request: ChatRequest) -> Context:
        """Add a request's tokens, and return what the policy is to continue. Raise `ApiError`."""
        outline = _outline(request)
        extended = (x for x in reversed(self.turns) if _extends(outline, x.outline, request))
        earlier = max(extended, key=lambda turn: len(turn.outline), default=None)
        new = request.messages[len(earlier.outline) - 1 :] if earlier else request.messages
        turns = self.rules.turns
        try:
            if earlier:
                added = turns.observation(new, (), request.tools, earlier.context.tokens[-1])
            else:
                added = turns.prompt(new, (), request.tools)
        except ValueError as error:
            raise ApiError(f"The chat template can't write these messages: {error}.") from None
        context = earlier.context + added if earlier else added
        continues = earlier is not None and earlier is self.turns[-1]
        room = self._room(context, continues * added.length)
        if not self.turns:
            self._transcript = Transcript(context, is_examples_prompt=False)
        elif continues:
            self._transcript.add_observation(added)
        else:
            self._transcript.begin_sequence(context)
        (self._messages if self.turns else self._prompt).extend(map(_without_secrets, new))
        return replace(context, max_new_tokens=min(room, request.max_tokens or room))

    def add_reply(self, request: ChatRequest, reply: Rollout) -> ChatReply:
        """Append the turn that was sampled for a request, and return it as the agent gets it."""
        rules, prompt, message = self.rules, self._transcript.context, None
        if request.tools and request.may_call and not reply.truncated:
            with suppress(ValueError):  # the agent gets a malformed call as text
                message = rules.parser.parse(prompt.tokens, reply.actions, request.tools)
        stops = (*rules.config.sampling.stop, *request.stop)
        text = rules.turns.renderer.decode_completion(reply.actions, stops)
        text = min((text.removesuffix(stop) for stop in request.stop), key=len, default=text)
        message = message or as_message(text, splits_thought=bool(request.tools))
        self._transcript.add_reply(reply)
        self._messages.append(message)
        self._is_cut_off = reply.truncated
        self.turns.append(_Turn([*_outline(request), _gist(message)], self._transcript.context))
        return ChatReply(message, reply.truncated, prompt.length, len(reply.actions))

    def rollout(self, reward: float | None, is_broken: bool) -> Rollout:
        """Return the ended episode."""
        own, shown = self.example.row.input, "\n".join(map(text_of, self._prompt))
        episode = Episode(
            prompt=self._prompt,
            messages=self._messages,
            first_observation="" if own and own in shown else "\n" * bool(own) + shown,
            observations=self._transcript.observations,
            reward=reward,
            is_broken=is_broken,
        )
        return self._transcript.rollout(self._is_cut_off or self.is_full, episode)

    def _room(self, context: Context, appended: int) -> int:
        """Return the tokens that are left for a reply, or raise the error of a full context."""
        config = self.rules.config
        most_turns, budget = config.environment.max_turns, config.sampling.max_new_tokens
        longest = self.example.length + config.environment.added_prompt_tokens + budget
        rooms = {
            f"environment.max_turns={most_turns}": budget * (len(self.turns) < most_turns),
            f"sampling.max_new_tokens={budget}": budget - self._transcript.length - appended,
            "environment.max_observation_tokens, for what it adds": longest - context.length,
        }
        for limit in (limit for limit, room in rooms.items() if room < 1):
            self.is_full = True
            raise ApiError(
                f"This model's maximum context length is reached: the rollout is at {limit}.",
                "context_length_exceeded",
            )
        return min(rooms.values())


def _outline(request: ChatRequest) -> list[object]:
    return [request.tools, *map(_gist, request.messages)]


def _gist(message: Message) -> object:
    """Return what has to be equal for a message that comes back to be the same one."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(x["name"], json.dumps(x["arguments"], sort_keys=True)) for x in functions]
    return message["role"], text_of(message).strip(), calls


def _extends(outline: list[object], earlier: list[object], request: ChatRequest) -> bool:
    """Say whether a request is an earlier one with its reply, and then others' messages."""
    rest = request.messages[len(earlier) - 1 :]
    has_own_replies = any(message["role"] == "assistant" for message in rest)
    return bool(rest) and not has_own_replies and outline[: len(earlier)] == earlier


def _without_secrets(message: Message) -> Message:
    return {**message, "content": secrets.hidden(message["content"], is_error=False)}

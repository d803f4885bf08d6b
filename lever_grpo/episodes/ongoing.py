"""An episode while it is under way: its tokens, its messages, and whose turn it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.episodes import Episode, ToolCall
from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import Message, text_of, with_more_content
from lever_grpo.episodes.environment import Environment, failed, refusal
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.episodes.observations import Observation, bounded
from lever_grpo.errors import UserError
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.tool_calls import ToolCallParser
from lever_grpo.rendering.transcript import Transcript
from lever_grpo.rendering.turns import TurnRenderer
from lever_grpo.workers.calls import CallFailure

Answer = tuple[Message, ToolCall | None]  # a message for the policy, and any call that it answers


@dataclass(frozen=True)
class EpisodeRules:
    """What all of a run's episodes share: their limits, and how their turns become tokens."""

    config: LanguageConfig
    turns: TurnRenderer
    parser: ToolCallParser


class OngoingEpisode:
    """One episode, which takes each turn in three steps: `add_reply`, `respond` and `observe`."""

    def __init__(
        self, rules: EpisodeRules, example: PromptExample, environment: Environment
    ) -> None:
        self.rules, self.example, self.environment = rules, example, environment
        self.has_ended = False
        self.failure: CallFailure | None = None  # of the environment; a tool's is an observation
        self.reward: float | None = None
        self._prompt: Sequence[Message] = example.row.messages
        self._transcript = Transcript(Context.of(example, example.length), is_examples_prompt=True)
        self._first_observation = ""
        self._messages: list[Message] = []
        self._calls: list[ToolCall] = []
        self._parse_error = ""  # of the latest reply
        self._cut_observations = 0
        self._truncated = False

    @property
    def context(self) -> Context:
        """The prompt of the policy's next turn."""
        return replace(self._transcript.context, max_new_tokens=self._room)

    @property
    def turns(self) -> int:
        """The number of the policy's replies so far."""
        return sum(message["role"] == "assistant" for message in self._messages)

    def begin(self, messages: Sequence[Message] | None) -> None:
        """Add to the prompt what the environment's `reset` returned.

        A first message of the user's joins the prompt's last, and the others follow it.
        """
        if not messages or not any(message["content"] for message in messages):
            return
        turns, example = self.rules.turns, self.example
        observations = list(map(self._bounded, messages))
        first, *rest = added = [observation.message for observation in observations]
        *history, last = self._prompt
        if first["role"] == "user":
            self._prompt = [*history, with_more_content(last, first["content"]), *rest]
        else:
            self._prompt = [*history, *([last] if last["content"] else []), *added]
        self._first_observation = "\n".join(map(text_of, added))
        media = tuple(picture for observation in observations for picture in observation.media)
        prompt = turns.prompt(self._prompt, example.media + media, example.row.tools)
        self._transcript = Transcript(prompt, is_examples_prompt=False)

    def add_reply(self, reply: Rollout) -> None:
        """Append a sampled turn, and find the calls in it."""
        rules, tools, message = self.rules, self.example.row.tools, None
        self._parse_error = ""
        if tools and not reply.truncated:
            try:
                message = rules.parser.parse(self._transcript.context.tokens, reply.actions, tools)
            except ValueError as error:
                self._parse_error = str(error)
        text = rules.turns.renderer.decode_completion(reply.actions, rules.config.sampling.stop)
        self._messages.append(message or as_message(text, splits_thought=bool(tools)))
        self._transcript.add_reply(reply)
        has_calls = bool(message or self._parse_error)
        self._truncated = reply.truncated or (has_calls and self._is_last_turn)
        self.has_ended = self._truncated or self.failure is not None

    async def respond(self) -> list[Answer]:
        """Make the latest reply's calls in their order, or else let the environment answer it."""
        if self._parse_error:
            return [refusal("", self._parse_error)]
        if calls := self._messages[-1].get("tool_calls"):
            functions = (call["function"] for call in calls)
            return [await self.environment.call_tool(x["name"], x["arguments"]) for x in functions]
        answers = await self.environment.answer([*self._prompt, *self._messages])
        return [(message, None) for message in answers]

    def observe(self, answers: Sequence[Answer]) -> None:
        """Append the answers, or end the episode if there are none or no room for a reply."""
        if not answers or self._is_last_turn:
            self.has_ended, self._truncated = True, bool(answers)
            return
        observations = [self._observation(*answer) for answer in answers]
        messages = [observation.message for observation in observations]
        media = tuple(picture for observation in observations for picture in observation.media)
        tools, last_token = self.example.row.tools, self._transcript.context.tokens[-1]
        try:
            tokens = self.rules.turns.observation(messages, media, tools, last_token)
        except ValueError as error:
            roles = ", ".join(str(message["role"]) for message in messages)
            raise UserError(
                f"Can't write the messages of {roles} after a reply: {error}."
            ) from None
        if tokens.length >= self._room:
            self.has_ended = self._truncated = True
        else:
            self._transcript.add_observation(tokens)
            self._messages += [observation.with_pixels() for observation in observations]

    def rollout(self) -> Rollout:
        """Return the ended episode."""
        episode = Episode(
            prompt=self._prompt,
            messages=self._messages,
            first_observation=self._first_observation,
            observations=self._transcript.observations,
            calls=self._calls,
            cut_observations=self._cut_observations,
            reward=self.reward,
            is_broken=self.failure is not None,
            environment=self.environment.instance,
        )
        return self._transcript.rollout(self._truncated, episode)

    @property
    def _room(self) -> int:
        return self.rules.config.sampling.max_new_tokens - self._transcript.length

    @property
    def _is_last_turn(self) -> bool:
        return len(self._transcript.observations) + 1 >= self.rules.config.environment.max_turns

    def _observation(self, message: Message, call: ToolCall | None) -> Observation:
        """Bound an answer, and note its call. A tool's output that can't be shown is a failure."""
        try:
            observation = self._bounded(message)
        except CallFailure as failure:
            if call is None:
                raise
            message, call = failed(call.name, failure)
            observation = self._bounded(message)
        self._calls += [call] if call else []
        return observation

    def _bounded(self, message: Message) -> Observation:
        limit = self.rules.config.environment.max_observation_tokens
        try:
            observation = bounded(message, self.rules.turns, limit)
        except ValueError as error:
            raise CallFailure(str(error), f"returned what can't be shown: {error}") from None
        self._cut_observations += observation.is_cut
        return observation


def as_message(reply: str, splits_thought: bool) -> Message:
    """Return a reply without calls as a message. With tools, TRL gives the thought a field."""
    thought, has_thought, answer = reply.rpartition("</think>")
    if not (splits_thought and has_thought):
        return {"role": "assistant", "content": reply}
    thought = thought.strip().removeprefix("<think>").strip()
    return {"role": "assistant", "content": answer.lstrip(), "reasoning_content": thought}

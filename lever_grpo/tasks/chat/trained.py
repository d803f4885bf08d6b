"""A trained language model, ready for use. `lever_grpo.load` returns one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.parse import parse
from lever_grpo.core.rollouts import Rollout
from lever_grpo.core.seeds import derive_seed
from lever_grpo.data.chat.conversations import ChatRow, Conversation, chat_row, text_of
from lever_grpo.data.media import paths_of
from lever_grpo.data.records import Record
from lever_grpo.data.rows import plain_fields
from lever_grpo.engine.finished import serving
from lever_grpo.episodes.episode_text import plain_messages
from lever_grpo.episodes.examples import PromptExample, build_examples
from lever_grpo.episodes.rewards.combined import strip_thinking
from lever_grpo.episodes.runner import Runner
from lever_grpo.errors import UserError
from lever_grpo.models.rope import fix_rotary_factors
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.tasks.chat.spec import TaskSpec


class TrainedChatModel:
    """A finished run's language model, which completes prompts as it did in evaluation."""

    def __init__(
        self,
        config: LanguageConfig,
        spec: TaskSpec,
        policy: LanguagePolicy,
        runner_for: Callable[[LanguageConfig], Runner[Any]],
        prompt_limit: int,
        longest_in_training: int,
    ) -> None:
        self.model = policy.model  # a peft or transformers model
        self.tokenizer = policy.renderer.tokenizer
        self.processor = policy.renderer.processor and policy.renderer.processor.hf_processor
        self._config = config
        self._spec = spec
        self._policy, self._renderer = policy, policy.renderer
        self._runner_for, self._runner = runner_for, runner_for(config)
        self._last_sampling = config.sampling, self._runner  # which keeps a GPU's graphs
        self._prompt_limit, self._longest_in_training = prompt_limit, longest_in_training

    def generate(self, prompts: Sequence[Conversation | dict[str, Any]]) -> list[str]:
        """Complete each prompt greedily: a text, a list of messages, or a row of the run's data.

        If the run had tools or an environment, it plays an episode and returns the last reply.
        """
        pairs = self._complete(self._rows(prompts), skip=False)
        return [self._last_reply(rollout, self._config) for _, rollout in pairs]

    def sample(
        self,
        prompts: Sequence[Conversation | dict[str, Any]],
        n: int = 1,
        seed: int = 0,
        **sampling: Any,
    ) -> list[list[str]]:
        """Sample `n` completions of each prompt. Keywords replace the run's `sampling` settings."""
        if not isinstance(n, int) or n < 1:
            raise UserError(f"n={n!r} is not a number of samples.")
        values = self._config.model_dump(exclude_unset=True)
        config = parse(values | {"sampling": values["sampling"] | sampling})
        assert isinstance(config, LanguageConfig)
        examples = self._examples(self._rows(prompts), skip=False)
        seeds = [derive_seed(seed, "sample", example.id) for example in examples]
        if config.sampling != self._last_sampling[0]:
            self._last_sampling = config.sampling, self._runner_for(config)
        runner = self._last_sampling[1]
        with serving(runner.sampler, self._policy, examples):
            groups = runner.rollouts(examples, n, seeds)
        return [[self._last_reply(rollout, config) for rollout in group] for group in groups]

    def predict_file(self, source: str, beside: Path | None = None) -> list[dict[str, Any]]:
        """Complete each row of a file. Extra files, such as masks, go into the folder `beside`."""
        data, lines = self._config.data, list[dict[str, Any]]()
        rows = self._spec.read(source, "test", data, labelled=False)
        for example, rollout in self._complete(rows, data.skip_bad_rows):
            text = self._last_reply(rollout, self._config)
            row, in_thought = example.row, self._renderer.ends_in_think_tag(example.tokens)
            line = plain_fields(row.written)
            line |= {"prompt": row.prompt, **paths_of(row.media), "completion": text}
            if episode := rollout.episode:
                line |= {"prompt": episode.prompt, "messages": plain_messages(episode.messages)}
            if beside is not None:
                [answer] = strip_thinking([episode.messages if episode else text], [in_thought])
                line |= self._spec.predicted(row, answer, beside / str(len(lines) + 1))
            lines.append(line | {"truncated": rollout.truncated})
        return lines

    def _rows(self, prompts: Sequence[Any]) -> list[ChatRow]:
        if isinstance(prompts, str | dict) or any(map(_is_message, prompts)):
            raise UserError(
                "generate and sample take a list of prompts. Put a single one in a list."
            )
        try:
            rows = (self._parse_prompt(x, f"Prompt {i}") for i, x in enumerate(prompts, 1))
            return list(map(self._spec.prepare, rows))
        except ValueError as error:
            raise UserError(f"Can't use a prompt: {error}.") from None

    def _parse_prompt(self, prompt: Any, where: str) -> ChatRow:
        """Convert a text, a list of messages or a dict of columns to a row."""
        if isinstance(prompt, dict):
            data = self._config.data.model_copy(update={"media_root": None})
            return self._spec.row(Record(where, prompt), data, False)
        return chat_row(prompt, where=where)

    def _complete(self, rows: Sequence[ChatRow], skip: bool) -> list[tuple[PromptExample, Rollout]]:
        """Return each row's example and its greedy rollout.

        With `skip`, rows that can't be used are left out, and otherwise they are refused.
        """
        examples = self._examples(rows, skip)
        with serving(self._runner.sampler, self._policy, examples):
            return list(zip(examples, self._runner.greedy(examples), strict=True))

    def _examples(self, rows: Sequence[ChatRow], skip: bool) -> list[PromptExample]:
        """Build the rows' examples, and fit the model's rotary factors to them as training does."""
        data = self._config.data.model_copy(update={"skip_bad_rows": skip})
        examples = build_examples(rows, self._renderer, self._prompt_limit, data)
        longest = max((example.length for example in examples), default=0)
        added = self._config.sampling.max_new_tokens + self._config.environment.added_prompt_tokens
        fix_rotary_factors(self.model, max(longest + added, self._longest_in_training))
        return examples

    def _last_reply(self, rollout: Rollout, config: LanguageConfig) -> str:
        if rollout.episode:
            return text_of(rollout.episode.messages[-1])
        return self._renderer.decode_completion(rollout.actions, config.sampling.stop)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"role", "content"}

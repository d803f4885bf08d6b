"""A trained language model, ready for use. `lever_grpo.load` returns one."""

from collections.abc import Sequence
from typing import Any

from lever_grpo.config.language import LanguageConfig
from lever_grpo.data.conversations import ChatRow, Conversation, chat_row
from lever_grpo.errors import UserError
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.tasks.chat.kinds import kind_named
from lever_grpo.tasks.chat.task import questions


class TrainedChatModel:
    def __init__(self, config: LanguageConfig, policy: LanguagePolicy, prompt_limit: int) -> None:
        self.model = policy.model  # a peft or transformers model
        self.tokenizer = policy.renderer.tokenizer
        self._config = config
        self._policy = policy
        self._prompt_limit = prompt_limit

    def generate(self, prompts: Sequence[Conversation]) -> list[str]:
        """A greedy completion of each text or list of messages, rendered as in training."""
        if isinstance(prompts, str):
            raise UserError("generate takes a list of prompts.")
        try:
            rows = [chat_row(one, where=f"Prompt {i}") for i, one in enumerate(prompts, 1)]
        except ValueError as error:
            raise UserError(f"Can't use a prompt: {error}.") from None
        return [row["completion"] for row in self._complete(rows, skip=False)]

    def predict_file(self, source: str) -> list[dict[str, Any]]:
        data = self._config.data
        rows = kind_named(data.kind).read(source, "test", data, labelled=False)
        return self._complete(rows, data.skip_bad_rows)

    def _complete(self, rows: Sequence[ChatRow], skip: bool) -> list[dict[str, Any]]:
        renderer, stop = self._policy.renderer, self._config.sampling.stop
        asked = questions(rows, renderer, self._prompt_limit, skip)
        return [
            {
                "prompt": question.row.prompt,
                "completion": renderer.text(sample.actions, stop),
                "truncated": sample.truncated,
            }
            for question, sample in zip(asked, self._policy.greedy(asked), strict=True)
        ]

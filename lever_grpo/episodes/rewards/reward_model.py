"""A sequence-classification model as a reward function."""

from collections.abc import Sequence
from typing import Any

import torch

from lever_grpo.episodes.episode_text import episode_text, plain_messages
from lever_grpo.episodes.rewards.batch import completion_messages
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.precision import choose_dtype

TOKENS_AT_ONCE = 8192


class RewardModel:
    """Rewards a prompt and its completion with the model's one logit."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if (labels := model.config.num_labels) != 1:
            raise UserError(
                f"The reward model {model.name_or_path} has {labels} labels, and a reward is one "
                "number. Write a reward function that picks or combines them."
            )
        self.model, self.tokenizer = model.eval(), tokenizer
        model.config.get_text_config().use_cache = False
        # A decoder finds its last token by the padding's id. Without one it takes a row at a time.
        self.pad_id: int | None = model.config.get_text_config().pad_token_id

    @classmethod
    def load(cls, name: str, device: torch.device, trust_remote_code: bool) -> "RewardModel":
        """Load a model from the Hub or a folder. One whose head is not in its files is refused."""
        with pretrained.silence_warnings():
            model, report = pretrained.load(
                "AutoModelForSequenceClassification",
                name,
                dtype=choose_dtype("auto", device),
                output_loading_info=True,
                trust_remote_code=trust_remote_code,
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{name} is no reward model: its files lack {missing[0]}, which would be random."
            )
        tokenizer = pretrained.load("AutoTokenizer", name, trust_remote_code=trust_remote_code)
        return cls(model.to(device), tokenizer)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        """Return the reward of each completion."""
        rows = list(map(self._tokens, prompts, completions))
        size = 1 if self.pad_id is None else max(TOKENS_AT_ONCE // max(map(len, rows)), 1)
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        return [reward for batch in batches for reward in self._rewards(batch)]

    def _tokens(self, prompt: Any, completion: Any) -> list[int]:
        """Tokenise a conversation by the reward model's own template, and plain text as it is."""
        messages = plain_messages(completion_messages(completion))
        reply, tokenizer = episode_text(messages), self.tokenizer
        if isinstance(prompt, str):
            tokens = tokenizer(prompt + reply).input_ids
        elif tokenizer.chat_template:
            tokens = tokenizer.apply_chat_template([*prompt, *messages], return_dict=False)
        else:  # an encoder, trained on pairs of a question and an answer
            tokens = tokenizer("\n".join(turn["content"] for turn in prompt), reply).input_ids
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(tokens) > limit:
            raise ValueError(f"the text has {len(tokens)} tokens, and the model reads {limit}")
        return list(tokens)

    def _rewards(self, rows: list[list[int]]) -> list[float]:
        width, device = max(map(len, rows)), self.model.device
        ids = torch.tensor([row + [self.pad_id] * (width - len(row)) for row in rows])
        mask = torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]
        logits = self.model(input_ids=ids.to(device), attention_mask=mask.long().to(device)).logits
        return list(logits[:, 0].float().tolist())

"""The video QA task: naming the actions that a clip shows. Rows are Qwen-VL conversations."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.drawing import cached_sample_data
from lever_grpo.tasks.video_qa import rewards, rows, sample_data


def make_spec(config: LanguageConfig, device: torch.device) -> TaskSpec:
    """Return the spec of the video QA task."""
    kind = sample_data.KINDS[config.data.sample]
    return TaskSpec(
        headers=("conversations",),
        row=rows.parse_row,
        sample_data=partial(
            cached_sample_data, config.cache_dir, kind.name, partial(sample_data.draw, kind)
        ),
        rewards={
            "menu_accuracy": rewards.menu_accuracy,
            "think_format": rewards.think_format,
            "answer_format": rewards.answer_format,
        },
        baselines={"most_common": _most_common_baseline},
        own_columns=("answer", "conversations", "meta", "fps"),
        truth=lambda row: rewards.answer_key(row.columns["answer"]),
        details=lambda row, output: {"answer": row.columns["answer"]},
        headline=("terms/menu_accuracy", "terms/think_format", "terms/answer_format"),
    )


def _most_common_baseline(rows: Sequence[ChatRow]) -> Callable[[ChatRow], str]:
    """Return a baseline that always gives the most common answer among `rows`.

    Its format is perfect, so a model can beat it only by looking at the clip.
    """
    answers = [row.columns["answer"] for row in rows]
    [(commonest, _)] = Counter(map(rewards.answer_key, answers)).most_common(1)
    answer = next(answer for answer in answers if rewards.answer_key(answer) == commonest)
    return lambda row: f"<think></think><answer>{answer}</answer>"

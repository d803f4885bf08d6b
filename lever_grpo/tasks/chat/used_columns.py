"""Checking that the rows' columns reach the model, or some code that uses them."""

from collections.abc import Sequence

from lever_grpo.config.language import LanguageConfig
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.omissions import report_omission
from lever_grpo.data.records import column_key
from lever_grpo.data.unused_columns import check_columns
from lever_grpo.episodes.rewards.combined import Rewards
from lever_grpo.tasks.chat.spec import TaskSpec


def check_rows(
    rows: Sequence[ChatRow], config: LanguageConfig, spec: TaskSpec, rewards: Rewards
) -> None:
    """Name the columns that nothing is seen to use, and report what the rows show to be lost."""
    if spec.own_columns is None:
        return
    data = config.data
    names = rewards.names_in_code | (spec.toolbox.names if spec.toolbox else set())
    in_code = set(map(column_key, names))
    for row in rows if data.prompt_columns is None else ():
        # In TRL's format the prompt is whole, and such a column may be meant for the reward alone.
        if isinstance(row.prompt, str) and not row.is_instruction:
            for name in (name for name in row.joined if column_key(name) in in_code):
                report_omission(
                    data,
                    row.where,
                    f"a reward reads {name}, which would join the prompt. Say whether it "
                    f"should, with data.prompt_columns=[{name}] or data.prompt_columns=[].",
                )
    named = filter(None, (data.input_column, data.target_column, data.task_column))
    check_columns(rows, {*spec.own_columns, *map(column_key, named), *in_code}, spec.truth, data)

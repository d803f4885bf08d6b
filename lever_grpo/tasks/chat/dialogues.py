"""A whole conversation as an SFT target, in the tokens that an episode of it would have."""

from collections.abc import Sequence
from itertools import groupby

from lever_grpo.core.rollouts import Rollout
from lever_grpo.data.chat.conversations import Message, count_media, text_of
from lever_grpo.data.chat.messages import is_learnt
from lever_grpo.episodes.examples import PromptExample
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.transcript import Transcript
from lever_grpo.rendering.turns import TurnRenderer


def dialogue_target(example: PromptExample, turns: TurnRenderer) -> tuple[Rollout, int]:
    """Return a row's conversation with the assistant's turns in the loss, and its whole length.

    Raises ValueError if the chat template can't write it.
    """
    row, dialogue = example.row, example.row.dialogue
    assert dialogue is not None
    opening = dialogue.messages[: dialogue.first_target]
    shown = count_media(opening)
    if opening == row.messages:
        transcript = Transcript(Context.of(example, example.length), is_examples_prompt=True)
    else:
        prompt = turns.prompt(opening, dialogue.media[:shown], row.tools)
        transcript = Transcript(prompt, is_examples_prompt=False)
    rest = dialogue.messages[dialogue.first_target :]
    for is_reply, same in groupby(rest, lambda message: message["role"] == "assistant"):
        messages = list(same)
        if is_reply:
            tokens = turns.reply(_as_one_reply(messages))
            transcript.add_reply(Rollout(tokens, loss_mask=(_is_learnt(messages),) * len(tokens)))
        else:
            media = dialogue.media[shown : shown + count_media(messages)]
            last_token, shown = transcript.context.tokens[-1], shown + len(media)
            transcript.add_observation(turns.observation(messages, media, row.tools, last_token))
    return transcript.rollout(), transcript.context.length


def _as_one_reply(messages: Sequence[Message]) -> Message:
    """Join the assistant's messages, since some formats have one for each call of a turn."""
    reply = {key: value for message in messages for key, value in message.items()}
    reply["content"] = "\n".join(filter(None, map(text_of, messages)))
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return reply | {"tool_calls": calls} if calls else reply


def _is_learnt(messages: Sequence[Message]) -> bool:
    """Return whether a turn's messages are marked to be learnt, which all or none must be."""
    marks = set(map(is_learnt, messages))
    if len(marks) > 1:
        raise ValueError("only a part of one of the assistant's turns is marked to be learnt")
    return marks.pop()

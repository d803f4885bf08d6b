"""Prompts for a language model, judged by reward functions."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import TrainerState

from lever_grpo import console
from lever_grpo.config.language import LanguageConfig
from lever_grpo.data.conversations import ChatRow
from lever_grpo.data.records import BadRows
from lever_grpo.data.splits import Splits
from lever_grpo.errors import UserError
from lever_grpo.groups import Group, Outcome, Prediction, Sample
from lever_grpo.policies.language.policy import Prompt
from lever_grpo.policies.language.renderer import Renderer
from lever_grpo.policies.protocol import Policy
from lever_grpo.tasks.chat.functions import Call
from lever_grpo.tasks.chat.kinds import Kind
from lever_grpo.tasks.chat.rewards import Rewards, answers_of
from lever_grpo.tasks.protocol import Predictor, Task


@dataclass(frozen=True, eq=False, kw_only=True)
class Question(Prompt):
    row: ChatRow


def questions(
    rows: Sequence[ChatRow], renderer: Renderer, limit: int, skip: bool
) -> list[Question]:
    """Rendered once. A prompt is never cut: one over the limit is a bad row."""
    bad, found = BadRows(skip), list[Question]()
    for row in rows:
        try:
            tokens = renderer.prompt(row.prompt)
            if len(tokens) > limit:
                raise ValueError(f"the prompt has {len(tokens)} tokens, and the limit is {limit}")
            found.append(Question(id=len(found), task=row.task, tokens=tokens, row=row))
        except ValueError as error:
            bad.add(f"{row.where}: {error}.")
    bad.report()
    if rows and not found:
        raise UserError(f"None of {len(rows)} prompts can be used, such as {rows[0].where}.")
    if typed := [row for row in rows if renderer.has_control_token(row.input)]:
        console.warn(
            f"{len(typed)} prompts hold chat control tokens, which are read as plain text. One is "
            f"{typed[0].where}. If the template is applied already, set chat.prerendered=true."
        )
    return found


class ChatTask(Task[Question]):
    def __init__(
        self,
        config: LanguageConfig,
        kind: Kind,
        splits: Splits[ChatRow],
        renderer: Renderer,
        rewards: Rewards,
        prompt_limit: int,
    ) -> None:
        self.config, self.kind, self.renderer, self.rewards = config, kind, renderer, rewards
        self.train, self.val, self.test = (
            questions(rows, renderer, prompt_limit, config.data.skip_bad_rows)
            for rows in (splits.train, splits.val, splits.test)
        )
        self.fingerprint = splits.fingerprint
        self.scored_by = f"from greedy completions, by {', '.join(rewards.functions)}"
        self.headline = kind.headline
        self.state = TrainerState(epoch=0, max_steps=config.grpo.max_steps or 1)
        every_row = [*splits.train, *splits.val, *splits.test]
        self.column_names = list(dict.fromkeys(name for row in every_row for name in row.columns))
        if unknown := set(config.judge.tasks or ()) - {row.task for row in every_row}:
            raise UserError(f"judge.tasks names {', '.join(unknown)}, which no row belongs to.")
        self._room = prompt_limit + config.sampling.max_new_tokens
        self._targets = self._render_targets() if config.sft.max_steps and self.train else []

    def begin_step(self, step: int, steps: int, epoch: int) -> None:
        self.state.global_step, self.state.max_steps, self.state.epoch = step, steps, epoch

    def judge(
        self, examples: Sequence[Question], samples: Sequence[Sequence[Sample]]
    ) -> list[list[Outcome]]:
        return self.rewards(self._call(examples, samples))[0]

    def stored_groups(self) -> list[Group]:
        return self._targets

    def evaluate(self, policy: Policy[Question], examples: Sequence[Question]) -> list[Prediction]:
        size, found = self.config.sampling.batch_size, list[Prediction]()
        with console.progress("Generating", len(examples)) as advance:
            for start in range(0, len(examples), size):
                batch = examples[start : start + size]
                found += self._predictions(batch, policy.greedy(batch))
                advance(len(batch))
        return found

    def baselines(self) -> Mapping[str, Predictor[Question]]:
        return {name: partial(self._baseline, say) for name, say in self.kind.baselines.items()}

    def summarise(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        return super().summarise(predictions) | self.kind.metrics(predictions)

    def _render_targets(self) -> list[Group]:
        bad, groups = BadRows(self.config.data.skip_bad_rows), []
        for question in self.train:
            if (text := question.row.completion) is None:
                continue
            tokens = self.renderer.target(question.row.prompt, text)
            if (length := len(question.tokens) + len(tokens)) > self._room:
                bad.add(f"{question.row.where}: it has {length} tokens; the limit is {self._room}.")
            else:
                groups.append(Group(question, [Sample(tokens)], [Outcome(1.0, correct=True)]))
        bad.report()
        if not groups:
            raise UserError(
                "SFT needs rows with a completion, and none has one. Set sft.max_steps=0."
            )
        return groups

    def _baseline(
        self, say: Callable[[ChatRow], str], examples: Sequence[Question]
    ) -> list[Prediction]:
        replies = [self.renderer.target(one.row.prompt, say(one.row)) for one in examples]
        return self._predictions(examples, list(map(Sample, replies)))

    def _predictions(self, examples: Sequence[Question], samples: list[Sample]) -> list[Prediction]:
        outcomes, extras = self.rewards(self._call(examples, [[sample] for sample in samples]))
        found = []
        for i, (one, sample, [outcome]) in enumerate(zip(examples, samples, outcomes, strict=True)):
            output = self._text(sample)
            [answer] = answers_of([output], [self.renderer.opens_a_thought(one.tokens)])
            details = {
                "input": one.row.input,
                "output": output,
                **self.kind.details(one.row, answer),
            }
            details |= {name: _plain(values[i]) for name, values in extras.items()}
            found.append(
                Prediction(one.id, one.task, [*sample.actions], _scores(sample, outcome), details)
            )
        return found

    def _call(self, examples: Sequence[Question], samples: Sequence[Sequence[Sample]]) -> Call:
        pairs = [
            (one.row, sample) for one, own in zip(examples, samples, strict=True) for sample in own
        ]
        columns = {name: [row.columns.get(name) for row, _ in pairs] for name in self.column_names}
        columns |= {
            "prompts": [row.prompt for row, _ in pairs],
            "completions": [_as_reply(row, self._text(sample)) for row, sample in pairs],
            "completion_ids": [list(sample.actions) for _, sample in pairs],
            "in_thought": [
                self.renderer.opens_a_thought(q.tokens)
                for q, own in zip(examples, samples, strict=True)
                for _ in own
            ],
            "lever_grpo_rows": [row for row, _ in pairs],
        }
        ends = list(itertools.accumulate(map(len, samples), initial=0))
        groups = [slice(*span) for span in itertools.pairwise(ends)]
        return Call(
            columns, {"trainer_state": self.state}, groups, [one.row.where for one in examples]
        )

    def _text(self, sample: Sample) -> str:
        return self.renderer.text(sample.actions, self.config.sampling.stop)


def _as_reply(row: ChatRow, text: str) -> Any:
    return text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]


def _scores(sample: Sample, outcome: Outcome) -> dict[str, float]:
    if outcome.reward is None:
        return {}
    own = {"reward": outcome.reward, "accuracy": float(outcome.correct)}
    own |= {"length": len(sample.actions), "truncated": float(sample.truncated)}
    return own | {f"terms/{name}": value for name, value in outcome.terms.items()}


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else str(value)

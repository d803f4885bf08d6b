"""The teacher of on-policy distillation, which gives its log-probs of the policy's own tokens.

They are at temperature 1, since a server knows no other for a prompt.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from lever_grpo.config import language
from lever_grpo.core.rollouts import Rollout
from lever_grpo.errors import Unscorable, UserError
from lever_grpo.models import pretrained
from lever_grpo.models.endpoint import Endpoint
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.rendering.context import Segments
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Tokens

_OTHER_VOCABULARY = "Distillation compares them token by token, so they need one tokenizer."
_PROBE = "The quick brown fox wrote def f(x): return x ** 2 + 3.14159 on 12 March, naturally."


class Teacher(ABC):
    """A frozen model with the policy's vocabulary."""

    identity: object  # JSON values that change with its weights

    def __init__(self) -> None:
        self._latest: dict[int, tuple[Rollout, list[float]]] = {}  # by the rollout's id

    def advantages(self, examples: Sequence[Any], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Return its log-prob less the sampler's at each action, or 0 where the policy had no say.

        Each rollout comes with its own example. The sum is an estimate of the negative reverse KL.
        """
        if any(id(rollout) not in self._latest for rollout in rollouts):
            log_probs = self._log_probs(examples, rollouts)
            self._latest = {id(x): (x, y) for x, y in zip(rollouts, log_probs, strict=True)}
        gaps = []
        for rollout in rollouts:
            at_chosen = iter(self._latest[id(rollout)][1])
            pairs = zip(rollout.loss_mask, rollout.policy_log_probs, strict=True)
            gaps.append([next(at_chosen) - own if is_chosen else 0.0 for is_chosen, own in pairs])
        return gaps

    @abstractmethod
    def _log_probs(self, examples: Sequence[Any], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Return each rollout's log-probs at the actions that the policy chose."""


class TeacherReward:
    """The reward `teacher`: the mean of a reply's advantages, which is 0 where the two agree."""

    teacher: Teacher  # which loads after the rewards do

    def __call__(
        self, lever_grpo_examples: Sequence[Any], lever_grpo_rollouts: Sequence[Rollout]
    ) -> list[float | None]:
        rollouts = lever_grpo_rollouts
        if not all(rollout.policy_log_probs for rollout in rollouts):  # as a baseline's lack them
            return [None] * len(rollouts)
        gaps = self.teacher.advantages(lever_grpo_examples, rollouts)
        return [fmean(x.at_chosen(own)) for x, own in zip(rollouts, gaps, strict=True)]


class LocalTeacher(Teacher):
    """A teacher on the policy's own device."""

    def __init__(self, model: LanguagePolicy, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.identity = [pretrained.identity(name) for name in names]

    @staticmethod
    def check_vocabulary(name: str, tokenizer: Any, renderer: Renderer) -> None:
        """Refuse a teacher whose tokenizer numbers any of the policy's tokens otherwise."""
        theirs, ours = tokenizer.get_vocab(), renderer.tokenizer.get_vocab()
        if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
            raise UserError(
                f"The teacher {name} has another vocabulary than the policy, in {len(differing):,} "
                f"tokens such as {min(differing)!r}. {_OTHER_VOCABULARY}"
            )

    @torch.no_grad()
    def _log_probs(self, examples: Sequence[Any], rollouts: Sequence[Rollout]) -> list[list[float]]:
        most = self.model.memory.tuning.max_pass_tokens
        passes: list[list[int]] = [[]]
        used = 0
        for i, (example, rollout) in enumerate(zip(examples, rollouts, strict=True)):
            if passes[-1] and used + len(rollout.actions) > most:
                passes.append([])
                used = 0
            is_shared = bool(passes[-1]) and example is examples[i - 1]
            used += len(rollout.actions) + (0 if is_shared else example.length)
            passes[-1].append(i)
        log_probs = []
        for rows in passes:
            own = [examples[i] for i in rows], [[rollouts[i]] for i in rows]
            output = self.model.compute_logprobs(*own, temperature=1.0)
            pairs = zip(output.log_probs.cpu(), output.loss_mask.cpu(), strict=True)
            log_probs += [values[is_chosen].tolist() for values, is_chosen in pairs]
        return log_probs


class ServedTeacher(Teacher):
    """A teacher behind a completions API that echoes a prompt's log-probs, as vLLM's does."""

    def __init__(self, settings: language.Teacher, renderer: Renderer) -> None:
        super().__init__()
        self.endpoint = Endpoint(settings, "teacher")
        tokens = renderer.encode_escaped(_PROBE)
        echo, written = self._echoes([tokens])[0].text, renderer.decode(tokens)
        if not echo.strip().startswith(written.strip()):
            raise UserError(
                f"The teacher {settings.name} has another vocabulary than the policy: it reads the "
                f"tokens of {written[:30]!r} as {echo[:30]!r}. {_OTHER_VOCABULARY}"
            )
        self.identity = self.endpoint.model

    def _log_probs(self, examples: Sequence[Any], rollouts: Sequence[Rollout]) -> list[list[float]]:
        pairs = zip(examples, rollouts, strict=True)
        by_rollout = [Segments([example], [[rollout]]) for example, rollout in pairs]
        whole = [start + rest for segments in by_rollout for start, rest in _sequences(segments)]
        echoes = iter(self._echoes(whole))
        log_probs = []
        for segments in by_rollout:
            values: list[float] = []
            for start, rest in _sequences(segments):
                values += next(echoes).logprobs.token_logprobs[len(start) :][: len(rest)]
            log_probs.append([values[i] for i in segments.chosen.tolist()])
        return log_probs

    def _echoes(self, prompts: Sequence[Tokens]) -> list[Any]:
        """Return the server's choice for each prompt, with the log-probs of all its tokens."""
        choices = {}

        def request(tokens: Tokens) -> None:
            options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
            choice = self.endpoint.complete([*tokens], **options).choices[0]
            if choice.logprobs and len(choice.logprobs.token_logprobs or ()) >= len(tokens):
                choices[tokens] = choice

        self.endpoint.run_concurrently(request, [*dict.fromkeys(prompts)])
        if missing := len(set(prompts) - set(choices)):
            raise Unscorable(
                f"The teacher gave no log-probs for {missing} prompts of token ids. Its "
                "completions API has to support `echo`, and its tokenizer has to be the policy's."
            )
        return [choices[tokens] for tokens in prompts]


def _sequences(segments: Segments) -> list[tuple[Tokens, Tokens]]:
    """Return each completion with its prompt's tokens."""
    pairs = zip(segments.prompts, segments.completions, strict=True)
    return [(prompt.tokens, tokens) for prompt, group in pairs for tokens in group]

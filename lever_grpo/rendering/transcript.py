"""An episode's tokens as they grow, turn by turn, into a rollout."""

from lever_grpo.core.episodes import Episode
from lever_grpo.core.rollouts import Rollout
from lever_grpo.rendering.context import Context
from lever_grpo.rendering.tokens import Rendered


class Transcript:
    """The policy's replies and the observations between them. Nothing in it is ever rewritten."""

    def __init__(self, prompt: Context, is_examples_prompt: bool) -> None:
        self.context = prompt  # all that the policy reads before its next token
        self.observations: list[range] = []  # as indices into the actions
        self.length = 0  # of the replies and observations, with their images expanded
        self._actions: list[int] = []
        self._contexts = [] if is_examples_prompt else [(0, prompt)]
        self._loss_mask: list[bool] = []
        self._log_probs: list[float] = []
        self._policy_log_probs: list[float] = []
        self._versions: list[int] = []

    def add_reply(self, reply: Rollout) -> None:
        """Append a turn of the policy's."""
        self.context += Context.of(Rendered(tokens=reply.actions))
        self.length += len(reply.actions)
        self._actions += reply.actions
        self._loss_mask += reply.loss_mask
        self._log_probs += reply.log_probs or ()
        self._policy_log_probs += reply.policy_log_probs
        self._versions += reply.versions

    def add_observation(self, observation: Context) -> None:
        """Append what the environment wrote, up to where the policy's next turn begins."""
        start, count = len(self._loss_mask), len(observation.tokens)
        self.context += observation
        self.length += observation.length
        self._actions += observation.tokens
        self.observations.append(range(start, start + count))
        self._loss_mask += [False] * count
        self._log_probs += [0.0] * count
        self._policy_log_probs += [0.0] * count
        self._versions += self._versions[-1:] * count
        if observation.media:
            self._contexts.append((start + count, self.context))

    def begin_sequence(self, prompt: Context) -> None:
        """Have the next reply follow another prompt, and not what came before it."""
        start = len(self._actions)
        self.context = prompt
        self.observations.append(range(start, start))
        self._contexts.append((start, prompt))

    def rollout(self, truncated: bool = False, episode: Episode | None = None) -> Rollout:
        """Return the whole as one rollout. It has log-probs if its replies were sampled."""
        is_sampled = len(self._log_probs) == len(self._loss_mask)
        return Rollout(
            actions=tuple(self._actions),
            truncated=truncated,
            log_probs=tuple(self._log_probs) if is_sampled else None,
            policy_log_probs=tuple(self._policy_log_probs) if is_sampled else (),
            loss_mask=tuple(self._loss_mask),
            versions=tuple(self._versions) if is_sampled else (),
            contexts=tuple(self._contexts),
            episode=episode,
        )

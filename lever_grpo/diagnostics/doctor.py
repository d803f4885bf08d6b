"""The doctor, which decides when each check of a run's health is made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from lever_grpo.config.algorithm import NoKL
from lever_grpo.core.rollouts import Prediction
from lever_grpo.core.steps import Step
from lever_grpo.diagnostics.checks import (
    data,
    divergence,
    gradients,
    log_probs,
    progress,
    rewards,
    samples,
)
from lever_grpo.diagnostics.checks.dead_groups import dead_groups
from lever_grpo.diagnostics.checks.media import media_ignored
from lever_grpo.diagnostics.checks.reward_hacking import reward_hacking
from lever_grpo.diagnostics.checks.server import ServerWatch, other_base
from lever_grpo.diagnostics.checks.weights import WeightWatch
from lever_grpo.diagnostics.evidence import Probe, Validation, Window
from lever_grpo.diagnostics.finding import Findings
from lever_grpo.diagnostics.finding_log import Checks, FindingLog
from lever_grpo.diagnostics.history import History, Peak, summarise_group
from lever_grpo.errors import Unscorable
from lever_grpo.runs.context import RunContext
from lever_grpo.runtime import console, ranks
from lever_grpo.strategies.reference import Reference

ProbeCheck = Callable[[Probe], Findings]
WindowCheck = Callable[[Window], Findings]

# A cause comes before its symptoms, since the first fault stops the run.
_PREFLIGHT_CHECKS: Sequence[ProbeCheck] = (
    log_probs.wrong_mask,
    gradients.no_gradient,
    media_ignored,
)
_LATER_PREFLIGHT_CHECKS = (
    log_probs.logprob_mismatch,
    samples.targets_too_long,
    rewards.targets_lack_thought,
)
BATCH_CHECKS: Sequence[WindowCheck] = (data.task_missing, rewards.unscored_groups)
_REWARD_CHECKS: Sequence[WindowCheck] = (dead_groups, rewards.idle_terms, rewards.misordered)
_SAMPLE_CHECKS = (samples.short_completions, samples.truncated, samples.entropy_collapse)
_ONLINE_CHECKS = (*BATCH_CHECKS, *_SAMPLE_CHECKS, *_REWARD_CHECKS)
_OPENING_STEPS, _FIRST_PROBE_STEP, _CLIPPED_STEPS_KEPT = 2, 5, 5


@dataclass(frozen=True)
class PolicyChecks:
    """The checks that only one kind of policy needs."""

    preflight: Sequence[ProbeCheck] = ()  # run before training
    rollout_checks: Sequence[ProbeCheck] = ()  # run before training, and on a stage's first steps
    window_checks: Sequence[WindowCheck] = ()  # run after each step that sampled


class Doctor:
    """Runs the checks before and during training, warns of problems, and stops on faults.

    Every rank runs every check, and all of them stop together.
    """

    def __init__(self, context: RunContext, extra_checks: PolicyChecks) -> None:
        self.context = context
        self.extra_checks = extra_checks
        self.settings = context.config.doctor
        self.online_checks: Sequence[WindowCheck] = (*extra_checks.window_checks, *_ONLINE_CHECKS)
        self.finding_log = FindingLog(stops_on_faults=self.settings.on_fault == "stop")
        self.boundaries: list[str] = []
        self.history = History()
        self._server_watch: ServerWatch | None = None

    def preflight(self) -> None:
        """Check before any training that the data has no leak and that the policy works at all."""
        self.finding_log.run("before training", lambda: data.data_leak(self.context))
        if not self.settings.enabled:
            return
        strategy, config, task = self.context.strategy, self.context.config, self.context.task
        strategy.begin_stage("grpo")
        has_kl = not config.grpo.skipped and not isinstance(config.kl, NoKL)
        reference = Reference(strategy) if has_kl else None  # so faults show before pretraining
        checks = (
            *self.extra_checks.rollout_checks,
            *_PREFLIGHT_CHECKS,
            lambda _: self._check_server(),
            *_LATER_PREFLIGHT_CHECKS,
            *self.extra_checks.preflight,
        )
        with self._probing():
            self.finding_log.run("before training", lambda: other_base(self.context, task.probes()))
            self._probe = ranks.on_all(lambda: Probe.sample(self.context, task.probes(), reference))
            if self.context.sampler.has_own_weights:
                self._server_watch = ServerWatch(self._probe)
            for check in checks:
                self.finding_log.run("before training", partial(check, self._probe))
        self._probe.reference = None

    def check_stored_groups(self) -> None:
        """Check the tasks and rewards of the stored groups, if training uses their rewards."""
        if self.settings.enabled and self.context.config.weighs_stored_groups:
            groups, history = self.context.task.stored_groups(), History()
            history.record_groups(groups)
            summaries = list(map(summarise_group, groups))
            window = Window(**vars(self.context), groups=summaries, history=history, stored=True)
            findings = chain(*(check(window) for check in (*BATCH_CHECKS, *_REWARD_CHECKS)))
            self.finding_log.run("before training", lambda: findings)

    def record_start(self, validation: Sequence[Prediction]) -> None:
        """Record the untrained policy's validation rewards, to compare later ones with."""
        self.history.record_validation(validation)

    def begin_stage(self, steps_done: int, peak_lr: float, reference: Reference | None) -> None:
        """Start watching a stage's weights. Before GRPO's first step, check the reference too."""
        if not self.settings.enabled:
            return
        self._weight_watch = WeightWatch(self.context, peak_lr)
        if not steps_done:
            self.history = replace(
                self.history, steps=[], progress=[], non_finite=0, tied_from_start=0, peak=None
            )
        if reference is not None:
            self._probe = probe = replace(self._probe, reference=reference)  # with no cached output
            ranks.on_all(lambda: probe.output)
            if not steps_done:
                self.finding_log.run("before GRPO", lambda: log_probs.reference_differs(probe))

    def after_step(self, step: Step, is_last: bool) -> None:
        """Record an optimiser step in the history, and run the checks that are due after it."""
        if self.settings.enabled:
            when = f"{step.title} step {step.number}"
            self._record_step(step)
            if step.number <= _OPENING_STEPS and not step.reuses_groups:
                self._run_probing(when, lambda: self._check_boundaries(step))
            due = step.number % self.settings.probe_every == 0 or step.number == _FIRST_PROBE_STEP
            # A server that has missed an update shows as a drift, and is the better explanation.
            is_drifting = any(log_probs.logprob_drift(self.context, step))
            if self._server_watch and (due or is_drifting or step.number <= _OPENING_STEPS):
                self._run_probing(when, self._check_server)
            self.finding_log.run(when, lambda: self._check_step(step))
            if step.stage == "grpo" and step.metrics["kl"] is not None and (due or is_last):
                self._run_probing(when, lambda: self._check_reference(step, due))

    def after_validation(self, validation: Validation) -> None:
        """Record a validation's rewards, and check what the stage has made of the policy."""
        if self.settings.enabled:
            self.history.record_validation(validation.latest)
            self.history.peak = peak = progress.highest_reward(validation, self.history.peak)
            when = f"{validation.title} step {validation.step}"
            if self._server_watch:
                self._run_probing(when, self._check_server)
            self.finding_log.run(when, lambda: self._check_validation(validation, peak))

    @contextmanager
    def stop_if_unscorable(self) -> Iterator[None]:
        """Turn an `Unscorable` error into a finding that stops the run.

        Training can't go on without rewards, whatever `doctor.on_fault` says.
        """
        try:
            yield
        except Unscorable as error:
            self.finding_log.stop(rewards.unscorable(str(error)))

    @property
    def needs_more_steps(self) -> bool:
        """Whether a dry run should go on, because a few more steps could show a fault."""
        groups, settings = self.history.groups, self.settings
        dead = dead_groups in self.online_checks and not any(group.live for group in groups)
        unscored = sum(group.scored < 2 for group in groups) > settings.unscored_stop * len(groups)
        filling = 0 < len(groups) < settings.window
        diverging = 0 < self.history.non_finite < settings.non_finite_stop
        return diverging or (filling and (dead or unscored))

    def summary(self) -> dict[str, Any]:
        """Return the findings and the prompt boundaries, for the run's summary file."""
        findings = self.finding_log.findings
        records = [asdict(finding) | {"message": finding.message} for finding in findings]
        withdrawn = list(map(asdict, self.finding_log.withdrawn))
        return {"findings": records, "withdrawn": withdrawn, "boundaries": self.boundaries}

    def state_dict(self) -> dict[str, Any]:
        """Return the findings, boundaries and history for a checkpoint.

        After a stop the window is left out, since the fault may be mended before the run resumes.
        """
        history = self.history
        if self.finding_log.has_stopped:
            tied = history.tied_from_start and 0
            history = replace(history, steps=[], non_finite=0, tied_from_start=tied)
        return {
            "findings": list(map(asdict, self.finding_log.findings)),
            "withdrawn": list(map(asdict, self.finding_log.withdrawn)),
            "boundaries": self.boundaries,
            "history": history.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        """Restore the findings, boundaries and history from a checkpoint."""
        if saved is None:  # older checkpoints have none
            return
        self.finding_log.restore(saved["findings"], saved.get("withdrawn", []))
        self.boundaries = saved["boundaries"]
        self.history = History.from_state_dict(saved["history"])

    def _record_step(self, step: Step) -> None:
        """Add a step's metrics to the history, and its groups too if they are freshly sampled."""
        history, metrics = self.history, step.metrics
        history.non_finite = 0 if divergence.is_finite(step) else history.non_finite + 1
        history.entropy = metrics.get("entropy", history.entropy)
        if step.stage == "grpo" and metrics.get("entropy") is not None:
            history.entropies.append(metrics["entropy"])
            del history.entropies[samples.ENTROPY_STEPS : -samples.ENTROPY_STEPS]
        history.clipped = [*history.clipped[1 - _CLIPPED_STEPS_KEPT :], metrics.get("clipped") or 0]
        if step.stage == "pretrain":
            history.progress.append(-metrics.get("loss", 0.0))
        elif (reward := metrics.get("reward/expected", metrics["reward/mean"])) is not None:
            history.progress.append(reward)
        if metrics.get("online") and not step.reuses_groups:
            terms = self.context.task.accuracy_terms
            history.add_step([summarise_group(x, terms) for x in step.groups], self.settings.window)
            history.record_groups(step.groups)

    def _check_server(self) -> Findings:
        """Compare the sampler's server with the trainer, if there is one."""
        if self._server_watch:
            yield from self._server_watch.check()

    def _check_step(self, step: Step) -> Findings:
        """Run the checks of every step, and those of the window if the step sampled online."""
        context = self.context
        yield from divergence.not_finite(context, step, self.history.non_finite)
        yield from divergence.runaway(context, step, self.history.clipped)
        yield from samples.entropy_rising(context, self.history.entropies)
        yield from log_probs.logprob_drift(context, step)
        yield from self._weight_watch.weights_unchanged(step)
        if step.metrics.get("online"):
            window = Window(**vars(context), groups=self.history.groups, history=self.history)
            yield from chain(*(check(window) for check in self.online_checks))

    def _check_validation(self, validation: Validation, peak: Peak) -> Findings:
        """Check a stage's progress. The stage is the topic, so each stage reports for itself."""
        fell = progress.validation_fell(validation, peak, self.history.progress)
        hacked = reward_hacking(self.context, validation) if validation.stage == "grpo" else ()
        stalled = progress.frozen_backbone(self.context, validation)
        static = progress.policy_static(self.context, validation)
        for finding in chain(stalled, static, fell, hacked):
            yield replace(finding, topic=validation.title)

    def _check_reference(self, step: Step, is_due: bool) -> Findings:
        """Check that the reference is unchanged and, if due, that the KL term is not dominant."""
        yield from log_probs.reference_moved(self._probe)
        yield from gradients.kl_dominates(self._probe, step) if is_due else ()

    def _check_boundaries(self, step: Step) -> Findings:
        """Show the user where an optimiser step's first prompt ends and its completion begins.

        If the step's rollouts were freshly sampled, also yield the findings of their checks.
        """
        examples = [group.example for group in step.groups]
        rollouts = [group.rollouts for group in step.groups]
        if boundary := self.context.task.boundary(examples[0], rollouts[0][0]):
            self.boundaries.append(f"{step.title} step {step.number}: {boundary}")
            console.say(self.boundaries[-1])
        if step.metrics.get("online"):
            probe = replace(self._probe, examples=examples, rollouts=rollouts)
            yield from chain(*(check(probe) for check in self.extra_checks.rollout_checks))

    def _run_probing(self, when: str, checks: Checks) -> None:
        with self._probing():
            self.finding_log.run(when, checks)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """Let checks sample from the policy, and take a gradient of their own through it."""
        with self.context.with_present_weights(), self.context.strategy.probing():
            yield

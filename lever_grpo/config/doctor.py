"""The doctor's thresholds."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from lever_grpo.config.section import Section, Share


class DoctorSettings(Section):
    enabled: bool
    on_fault: Literal["stop", "warn"]
    window: PositiveInt
    probe_every: PositiveInt
    live_warn: Share
    live_stop: Share
    solved: Share
    poor: Share
    unscored_stop: Share
    non_finite_stop: PositiveInt
    logprob_gap: PositiveFloat | None
    truncated: Share
    clipped: Share
    max_kl: PositiveFloat
    kl_gradient: PositiveFloat

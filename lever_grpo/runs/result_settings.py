"""The settings that decide a run's results, by which runs are told to be alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from lever_grpo.config.keys import flatten, is_within
from lever_grpo.config.markers import Incidental
from lever_grpo.config.parse import keys_with
from lever_grpo.runs.inputs import Inputs


def result_settings(settings: Mapping[str, Any], without: Sequence[str] = ()) -> dict[str, Any]:
    """Return the settings that decide a run's results, by dotted key, less those in `without`."""
    excluded = [*keys_with(Incidental), *without]
    return {key: value for key, value in flatten(settings).items() if not is_within(key, excluded)}


def content_settings(
    settings: Mapping[str, Any], inputs: Inputs, without: Sequence[str] = ()
) -> dict[str, Any]:
    """Return `result_settings`, with the hashes of files and code in the place of their names."""
    return {key: inputs.get(key, x) for key, x in result_settings(settings, without).items()}

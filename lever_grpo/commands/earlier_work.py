"""Whether a folder of a sweep holds a job's own earlier work."""

from collections.abc import Mapping
from typing import Any

from lever_grpo.config.schema import Config
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.inputs import input_hashes
from lever_grpo.runs.migration.records import migrated, stored_inputs
from lever_grpo.runs.result_settings import content_settings, result_settings
from lever_grpo.runs.settings_file import config_to_dict


def has_earlier_work(folder: RunFolder, config: Config) -> bool:
    """Return whether the folder holds this job's earlier work, which is then resumed.

    Results from other settings, data or code are refused, unless `overwrite` is set.
    """
    if config.overwrite or not (folder.has_record() and folder.has_results()):
        return False
    change = _first_change(folder.record(), config)
    if change:
        raise UserError(
            f"{folder.path} holds results from before {change} changed. Choose another "
            "hydra.sweep.dir, or replace them with overwrite=true."
        )
    return True


def _first_change(record: Mapping[str, Any], config: Config) -> str | None:
    """Name a setting, or the content of one, in which a config differs from a run's record."""
    values, stored = config_to_dict(config), migrated(record["config"])
    inputs, names = input_hashes(values), result_settings(values)
    old = content_settings(stored, stored_inputs(record))
    new = content_settings(values, inputs)
    for key, name in result_settings(stored).items():
        if old[key] != new.get(key):
            listed = f"[{','.join(map(str, name))}]" if isinstance(name, list) else name
            return f"the content of {key}={listed}" if name == names.get(key) else key
    return None

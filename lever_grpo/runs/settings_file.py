"""The YAML files in which a run and its export keep their settings."""

from pathlib import Path
from typing import Any

import yaml

from lever_grpo.config.schema import Config
from lever_grpo.data import files
from lever_grpo.data.tables.text_files import read_utf8
from lever_grpo.errors import UserError
from lever_grpo.runs.migration.records import migrated

FORMAT_VERSION = 1  # of all that a run folder holds


def stored_settings(path: str) -> dict[str, Any] | None:
    """Return the config stored in a run folder or an export, or None if `path` is neither.

    Keys that the file lacks get their defaults.
    """
    root = Path(path).expanduser()
    paths = (root / "config.yaml", root / "lever_grpo.yaml", root / "export" / "lever_grpo.yaml")
    file = next(filter(Path.is_file, paths), None)
    return migrated(read_settings(file)["config"]) if file else None


def config_to_dict(config: Config) -> dict[str, Any]:
    """Return the settings that were set in a config, as JSON-compatible values."""
    return config.model_dump(mode="json", exclude_unset=True)


def write_settings(path: Path, values: dict[str, Any]) -> None:
    """Write values to a YAML file, atomically, under the present format version."""
    document = {"format_version": FORMAT_VERSION, **values}
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    files.write_text(path, yaml.dump(document, Dumper=dumper, sort_keys=False, allow_unicode=True))


def read_settings(path: Path) -> dict[str, Any]:
    """Read a file that `write_settings` wrote. Raise UserError if it is damaged or too new."""
    try:
        values = yaml.load(read_utf8(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict) or not {"format_version", "config"} <= set(values):
        raise UserError(f"{path} is damaged, or was not written by lever-grpo.")
    files.check_version(values, FORMAT_VERSION, path)
    return values

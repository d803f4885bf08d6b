"""The YAML files in which a run and its export keep their settings."""

from pathlib import Path
from typing import Any

import yaml

from lever_grpo.config.parse import with_defaults
from lever_grpo.config.schema import Config
from lever_grpo.data import files
from lever_grpo.data.text_files import read_text
from lever_grpo.errors import UserError

FORMAT_VERSION = 1  # of all that a run folder holds


def stored_settings(path: str) -> dict[str, Any] | None:
    """Those of a run folder or an export, if it is one."""
    root = Path(path).expanduser()
    places = (root / "config.yaml", root / "lever_grpo.yaml", root / "export" / "lever_grpo.yaml")
    return next((with_defaults(read_settings(f)["config"]) for f in places if f.is_file()), None)


def plain(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


def write_settings(path: Path, values: dict[str, Any]) -> None:
    document = {"format_version": FORMAT_VERSION, **values}
    files.write_text(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))


def read_settings(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict) or not {"format_version", "config"} <= set(values):
        raise UserError(f"{path} is damaged, or was not written by lever-grpo.")
    files.check_version(values, FORMAT_VERSION, path)
    return values

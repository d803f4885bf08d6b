"""A run's export, which holds its own settings and so can be moved anywhere."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from lever_grpo.config.keys import flatten
from lever_grpo.config.paths import convert_paths, with_absolute_paths
from lever_grpo.config.schema import Config
from lever_grpo.data import files
from lever_grpo.errors import UserError
from lever_grpo.runs.folder import RunFolder, start_date
from lever_grpo.runs.migration.records import has_unchanged_files, migrated
from lever_grpo.runs.model_card import model_card
from lever_grpo.runs.model_record import model_fingerprints
from lever_grpo.runs.settings_file import config_to_dict, read_settings, write_settings

# Neither a resume nor the server that sampled is a part of the result.
_AS_FINISHED: dict[str, Any] = {"resume": None, "overwrite": False, "sampler": {"name": "local"}}
_NEEDED_TO_LOAD = ("selector.encoder", "image_encoder.name", "segmenter.name")


class Export:
    """The location and stored settings of an export, opened from its folder or from the run's."""

    def __init__(self, path: str | Path, run: str | Path | None = None) -> None:
        """Open an export. `run` is the folder of its run, if it does not lie in that."""
        root = Path(path).expanduser().resolve()
        self.path = root / "export" if (root / "export").is_dir() else root
        if not (self.path / "lever_grpo.yaml").is_file():
            unfinished = (root / "config.yaml").is_file()
            hint = f"Finish it with resume={root}." if unfinished else "Give a run's folder."
            raise UserError(f"{root} holds no finished run. {hint}")
        stored = read_settings(self.path / "lever_grpo.yaml")
        self.about = {
            key: x for key, x in stored.items() if key not in ("format_version", "config")
        }
        self.stage: str = stored["stage"]
        self.step: int | None = stored.get("step")  # of an export that `step=` has asked for
        self.date = date.fromisoformat(str(stored["date"])) if "date" in stored else None
        self.models: dict[str, dict[str, str]] = stored.get("models", {})  # their fingerprints
        self.longest_sequence: int = stored.get("longest_sequence", 0)  # in tokens, in training
        self._fingerprint: str = stored["data_fingerprint"]
        self._record: dict[str, Any] = {}
        if run or self.path.name == "export":
            with suppress(UserError):
                self._record = RunFolder(run or self.path.parent).record()
        # Its run knows where the user's files are. Otherwise they are sought in the working folder.
        values = with_absolute_paths(migrated((self._record or stored)["config"]))
        self.values = values | _AS_FINISHED
        if self.values.get("chat", {}).get("template"):  # the original may be gone, or changed
            self.values["chat"]["template"] = str(self.path / "chat_template.jinja")

    def was_trained_on(self, fingerprint: str) -> bool:
        """Return whether rows with this fingerprint are the run's."""
        is_untouched = bool(self._record) and has_unchanged_files(self._record)
        return fingerprint == self._fingerprint or is_untouched


def write_export(
    path: Path, write: Callable[[Path], None], config: Config, about: Mapping[str, Any]
) -> None:
    """Write an export folder, whole or not at all.

    `write` puts the policy's files into the folder that it is given. `about` is stored beside the
    config in lever_grpo.yaml. If it lacks them, it gets the run's first day and its models'
    fingerprints.
    """
    if "models" not in about:
        inputs = {"date": start_date(config).isoformat(), "models": model_fingerprints(config)}
        about = {**about, **inputs}
    settings = _published(config)
    is_local = settings["model"]["name"] != config_to_dict(config)["model"]["name"]
    with files.atomic_write(path) as tmp:
        tmp.mkdir()
        write(tmp)
        write_settings(tmp / "lever_grpo.yaml", {**about, "config": settings})
        files.write_text(tmp / "README.md", model_card(settings, about, is_local))
        for weights in tmp.rglob("*.safetensors"):  # safetensors ignores the umask
            shutil.copymode(tmp / "lever_grpo.yaml", weights)


def _published(config: Config) -> dict[str, Any]:
    """Return the settings without the user's loggers, and without the folders of their files."""
    watching = {"logger": {"kind": "none"}, "loggers": {}, "callbacks": {}}
    values = config_to_dict(config) | _AS_FINISHED | watching | {"cache_dir": "~/.cache/lever-grpo"}
    needed = [flatten(values).get(key) for key in _NEEDED_TO_LOAD]

    def shortened(name: str) -> str:
        path = Path(name)
        if name in needed:
            return f"~/{path.relative_to(Path.home())}" if Path.home() in path.parents else name
        if not path.is_absolute():
            return name
        return str(path.relative_to(Path.cwd())) if Path.cwd() in path.parents else path.name

    convert_paths(values, shortened)
    return values

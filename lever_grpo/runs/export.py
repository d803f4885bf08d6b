"""A finished run's export. It holds the settings that it needs, so it can be moved on its own."""

import shutil
from collections.abc import Callable
from pathlib import Path

from lever_grpo.config.parse import with_defaults
from lever_grpo.config.schema import Config
from lever_grpo.data import files
from lever_grpo.errors import UserError
from lever_grpo.runs.settings_file import plain, read_settings, write_settings


class Export:
    """Given the run's folder, or the export's own."""

    def __init__(self, path: str | Path) -> None:
        root = Path(path).expanduser().resolve()
        self.path = root / "export" if (root / "export").is_dir() else root
        if not (self.path / "lever_grpo.yaml").is_file():
            unfinished = (root / "config.yaml").is_file()
            hint = f"Finish it with resume={root}." if unfinished else "Give a run's folder."
            raise UserError(f"{root} holds no finished run. {hint}")
        stored = read_settings(self.path / "lever_grpo.yaml")
        self.stage: str = stored["stage"]
        self.fingerprint: str = stored["data_fingerprint"]
        self.values = with_defaults(stored["config"])


def write_export(
    path: Path, write: Callable[[Path], None], config: Config, about: dict[str, str]
) -> None:
    with files.replacing(path) as draft:
        draft.mkdir()
        write(draft)
        settings = plain(config) | {"resume": None, "overwrite": False}  # as if unbroken
        write_settings(draft / "lever_grpo.yaml", {**about, "config": settings})
        for weights in draft.rglob("*.safetensors"):  # written private, whatever the umask
            shutil.copymode(draft / "lever_grpo.yaml", weights)

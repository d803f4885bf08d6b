"""Where the YAML files are, and how Hydra is told about them."""

from functools import cache
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the YAML folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_yaml" if (_PACKAGE / "_yaml").is_dir() else _PACKAGE.parent
CONF = _ROOT / "conf"


@cache
def register() -> None:
    """Make each file in experiments/ an option of the `experiment` group."""
    OmegaConf.register_new_resolver("lever_grpo.either", lambda a, b: a or b, replace=True)
    for file in sorted((_ROOT / "experiments").glob("*.yaml")):
        ConfigStore.instance().store(
            group="experiment", name=file.stem, node=OmegaConf.load(file), package="_global_"
        )


def default_cache_dir() -> str:
    return str(OmegaConf.select(OmegaConf.load(CONF / "config.yaml"), "cache_dir"))

"""The location of the YAML files, and their registration with Hydra."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the YAML folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_yaml" if (_PACKAGE / "_yaml").is_dir() else _PACKAGE.parent
CONF = _ROOT / "conf"


@cache
def register() -> None:
    """Register our resolvers with OmegaConf, and our experiments and sweeps with Hydra.

    The files in experiments/ and sweeps/ become the options of `experiment` and `sweep`.
    """
    OmegaConf.register_new_resolver("lever_grpo.either", lambda a, b: a or b, replace=True)
    OmegaConf.register_new_resolver("lever_grpo.names", _quoted_names, replace=True)
    OmegaConf.register_new_resolver("lever_grpo.lora_or_full", _by_lora, replace=True)
    OmegaConf.register_new_resolver("lever_grpo.gpus_per_node", _gpus_per_node, replace=True)
    OmegaConf.register_new_resolver("lever_grpo.cpus_per_task", _cpus_per_task, replace=True)
    for group in ("experiment", "sweep"):
        for file in sorted((_ROOT / f"{group}s").glob("*.yaml")):
            ConfigStore.instance().store(file.stem, OmegaConf.load(file), group, "_global_")


def group_options() -> dict[str, list[str]]:
    """Return each config group that a user can choose from, with the names of its options."""
    folders = {group: _ROOT / f"{group}s" for group in ("experiment", "sweep")}
    folders |= {path.name: path for path in sorted(CONF.iterdir())}
    folders |= {"hydra/launcher": CONF / "hydra" / "launcher"}
    del folders["task"], folders["folders"]  # experiments and sweeps choose these
    options = {name: sorted(x.stem for x in path.glob("*.yaml")) for name, path in folders.items()}
    return {name: names for name, names in options.items() if names}


def _by_lora(with_lora: float, in_full: float, *, _root_: Any) -> float:
    """Return the learning rate for a LoRA adapter, or the lower one for training every weight."""
    return with_lora if _root_.lora.r else in_full


def _gpus_per_node(*, _root_: Any) -> int:
    """Return the GPUs that a job needs on a node: one for each rank, and any of `sampler.gpus`."""
    server = OmegaConf.select(_root_, "sampler.gpus") or [0]
    return int(max(_root_.trainer.devices, max(server) + 1))


def _cpus_per_task(for_each_gpu: int, *, _root_: Any) -> int:
    """Return a rank's CPUs, with its part of those for a server that the run starts."""
    sampler, ranks = _root_.sampler, _root_.trainer.devices
    starts_server = sampler.name == "vllm" and not sampler.base_url
    server_gpus = (len(sampler.gpus or ()) or ranks) if starts_server else 0
    return math.ceil(for_each_gpu * (ranks + server_gpus) / ranks)


def _quoted_names(arms: Iterable[str]) -> str:
    """Return the arms' names as the choices of a Hydra sweep: `'a','b'`."""
    return ",".join(f"'{name}'" for name in arms)


@cache
def task_defaults(task: str) -> dict[str, Any]:
    """Return the defaults in config.yaml and the task's file, without those of other groups."""
    files = [CONF / "config.yaml", CONF / "task" / f"{task}.yaml"]
    defaults: Any = OmegaConf.to_container(OmegaConf.merge(*map(OmegaConf.load, files)))
    return {key: value for key, value in defaults.items() if key not in ("defaults", "hydra")}


def default_cache_dir() -> str:
    """Return the `cache_dir` that a command uses when none is given."""
    return str(OmegaConf.select(OmegaConf.load(CONF / "config.yaml"), "cache_dir"))

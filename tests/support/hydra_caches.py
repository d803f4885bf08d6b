"""Sparing Hydra the work that it would repeat for each of a process's thousands of configs.

Commands that the tests run in a subprocess go without this.
"""

from functools import cache

import yaml
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader


@cache
def cache_hydra_inputs():
    """Parse each YAML text once, share the config store, and compose a plain run's config once."""
    load, get_mode = OmegaConf.load, Hydra.get_mode

    def load_parsed(file):
        if not hasattr(file, "read"):
            return load(file)
        return OmegaConf.create(_parse(file.read()) or {})

    def mode_if_it_may_be_set(hydra, config_name, overrides):
        may_be_set = any("sweep" in text or "hydra.mode" in text for text in overrides)
        return get_mode(hydra, config_name, overrides) if may_be_set else None

    OmegaConf.load = staticmethod(load_parsed)
    Hydra.get_mode = mode_if_it_may_be_set
    ConfigStore.__deepcopy__ = lambda store, memo: store  # it hands out copies of its configs


@cache
def _parse(text):
    return yaml.load(text, Loader=get_yaml_loader())

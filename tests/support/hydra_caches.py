"""Sparing Hydra the work that it would repeat for each of a process's thousands of configs.

Commands that the tests run in a subprocess go without this.
"""

import pickle
from dataclasses import replace
from functools import cache

import yaml
from hydra._internal import config_loader_impl
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import Overrides
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from lever_grpo.commands.multirun import AS_STORED
from lever_grpo.config.files import CONF


@cache
def cache_hydra_inputs():
    """Parse each YAML text once, share the config store, and merge each choice of options once."""
    _cache_merged_options()
    load, get_mode = OmegaConf.load, Hydra.get_mode

    def load_parsed(file):
        if not hasattr(file, "read"):
            return load(file)
        return pickle.loads(_parse(file.read()))

    def mode_if_it_may_be_set(hydra, config_name, overrides):
        may_be_set = any("sweep" in text or "hydra.mode" in text for text in overrides)
        return get_mode(hydra, config_name, overrides) if may_be_set else None

    OmegaConf.load = staticmethod(load_parsed)
    Hydra.get_mode = mode_if_it_may_be_set
    ConfigStore.__deepcopy__ = lambda store, memo: store  # it hands out copies of its configs


def _cache_merged_options():
    """Keep the config that each choice of group options gives, before other overrides apply."""
    create = config_loader_impl.create_defaults_list
    merge = ConfigLoaderImpl._compose_config_from_defaults_list
    lists, merged = {}, {}

    def is_shipped(repo):
        files = (source.path for source in repo.get_sources() if source.scheme() == "file")
        return set(files) == {str(CONF)}

    def create_once(repo, config_name, overrides_list, **options):
        if not is_shipped(repo):
            return create(repo, config_name, overrides_list, **options)
        values = Overrides(repo, overrides_list).config_overrides
        choices = [x.input_line for x in overrides_list if x not in values]
        key = repr((config_name, choices, options))
        if key not in lists:
            lists[key] = create(repo, config_name, overrides_list, **options)
        return replace(lists[key], config_overrides=values)

    def merge_once(loader, defaults, repo):
        key = tuple((x.config_path, x.package) for x in defaults)
        if not is_shipped(repo) or AS_STORED in str(key):  # which is another run's each time
            return merge(loader, defaults, repo)
        if key not in merged:
            merged[key] = pickle.dumps(merge(loader, defaults, repo))
        return pickle.loads(merged[key])

    config_loader_impl.create_defaults_list = create_once
    ConfigLoaderImpl._compose_config_from_defaults_list = merge_once


@cache
def _parse(text):
    return pickle.dumps(OmegaConf.create(yaml.load(text, Loader=get_yaml_loader()) or {}))

"""A command pays these costs once. A process that runs a thousand would spend minutes on them."""

import gc
import pickle

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.importlib_resources_config_source import (
    ImportlibResourcesConfigSource,
)
from hydra.core.config_store import ConfigStore


def read_each_config_once():
    ConfigStore.__deepcopy__ = lambda self, memo: self  # it hands out copies anyway
    for source in (FileConfigSource, ImportlibResourcesConfigSource):
        source.load_config = _remembering(source.load_config)


def _remembering(load):
    known = {}

    def load_config(self, config_path):
        key = (self.provider, self.path, config_path)
        if key not in known:
            known[key] = pickle.dumps(load(self, config_path))
        return pickle.loads(known[key])

    return load_config


def stop_scanning_what_is_loaded():
    """Each full collection would walk the million objects of torch and transformers."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)

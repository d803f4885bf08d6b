"""The fingerprints of the models that a run loads, by which a resume knows them."""

from collections.abc import Mapping
from pathlib import Path

from lever_grpo.config.keys import flatten, is_within
from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.markers import Unused, unused_settings
from lever_grpo.config.schema import Config
from lever_grpo.models.fingerprint import WEIGHTS, fingerprint, hash_file
from lever_grpo.runs.settings_file import config_to_dict

_MODEL_KEYS = (
    *("init_from", "model.name", "chat.template"),
    *("selector.encoder", "image_encoder.name", "segmenter.name"),
)
_TEXT = "text"


def model_sources(config: Config) -> dict[str, str]:
    """Return the folder, file or Hub name that each of a run's model settings makes it load."""
    settings, unused = flatten(config_to_dict(config)), [*unused_settings(config, Unused)]
    unused += ["model"] if settings["model.kind"] == "endpoint" else []
    keys = (key for key in _MODEL_KEYS if settings.get(key) and not is_within(key, unused))
    sources = {key: settings[key] for key in keys}
    if config.init_from and (export := Path(config.init_from, "export")).is_dir():
        sources["init_from"] = str(export)
    if config.init_from and isinstance(config, LanguageConfig):
        from lever_grpo.models.loading import locate  # torch is slow to load

        sources["model.name"] = locate(config, config.init_from, quiet=True)[0]
    return sources


def model_fingerprints(config: Config) -> dict[str, dict[str, str]]:
    """Return the fingerprint of each of `model_sources`, by its setting."""
    fingerprints = {}
    for key, source in model_sources(config).items():
        is_file = Path(source).is_file()
        fingerprints[key] = {_TEXT: hash_file(Path(source))} if is_file else fingerprint(source)
    fingerprints.get("chat.template", {}).pop(WEIGHTS, None)  # they are not used
    return fingerprints


def content_hash(hashes: Mapping[str, str]) -> str | None:
    """Return the part of a fingerprint that says which model or template file it is, if known."""
    return hashes.get(WEIGHTS) or hashes.get(_TEXT)

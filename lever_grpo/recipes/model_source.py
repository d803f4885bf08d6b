"""Finding and loading a language model: its tokenizer and limits first, and its weights later."""

from datetime import date
from pathlib import Path

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.fingerprint import WEIGHTS, fingerprint
from lever_grpo.models.loading import load_model, locate
from lever_grpo.models.precision import Precision, choose_dtype, training_precision
from lever_grpo.policies.language.memory_plan import device_memory
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.rendering.source import has_processor, is_vlm, load_renderer
from lever_grpo.runs.export import Export
from lever_grpo.runs.folder import RunFolder
from lever_grpo.runs.migration.records import stored_precision
from lever_grpo.runtime import console


class ModelSource:
    """A model's tokenizer and limits, which are quick to load. `policy` loads its weights."""

    def __init__(
        self,
        config: LanguageConfig,
        start: str | Path | None,
        has_media: bool = False,
        today: date | None = None,
    ) -> None:
        self.config = config
        self.base, self.adapter = locate(config, start)
        trust = config.model.trust_remote_code
        self.hf_config = hf_config = pretrained.load(
            "AutoConfig", self.base, trust_remote_code=trust
        )
        folder = self.adapter or self.base
        has_media = has_media or config.environment.images
        self.is_vlm = is_vlm(hf_config, has_media or (start is not None and has_processor(folder)))
        if not self.is_vlm:
            _refuse_vision_settings(config)
        tokenizer_file = Path(folder, "tokenizer_config.json")
        is_complete = has_processor(folder) if self.is_vlm else tokenizer_file.is_file()
        files = str(folder) if is_complete else self.base
        media = config.media if self.is_vlm else None
        self.renderer = load_renderer(self.base, files, hf_config, config.chat, media, trust, today)
        context = getattr(hf_config.get_text_config(), "max_position_embeddings", None) or 10**6
        added = config.environment.added_prompt_tokens
        if (room := context - config.sampling.max_new_tokens - added) < 1:
            also = " with environment.max_observation_tokens" * bool(added)
            raise UserError(
                f"sampling.max_new_tokens{also} leaves no room in a context of {context}."
            )
        self.prompt_limit: int = min(config.chat.max_prompt_tokens or room, room)

    def policy(self, device: torch.device, trains: bool = True) -> LanguagePolicy:
        """Load the weights onto the device, and wrap them in a policy that is ready to run."""
        policy = self.load(device, trains)
        policy.calibrate()
        return policy

    def load(
        self, device: torch.device, trains: bool = True, is_sharded: bool = False
    ) -> LanguagePolicy:
        """Load a policy that has yet to be calibrated. One to be sharded stays on the host."""
        if device.type == "cuda":  # so that execution.memory_gb is a limit, and not only a plan
            share = (
                device_memory(self.config, device)
                / torch.cuda.get_device_properties(device).total_memory
            )
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device.index)
        precision = self._precision(device, trains)
        dtype = precision.weights
        model = load_model(
            self.config, self.base, self.adapter, dtype, self.is_vlm, None if is_sharded else device
        )
        self._warn_of_other_base()
        return LanguagePolicy(model, self.renderer, self.config, precision, trains)

    def _precision(self, device: torch.device, trains: bool) -> Precision:
        """Resolve `model.dtype`. Under `auto`, a stored run goes on in its own precision."""
        setting: str = self.config.model.dtype
        earlier = self.config.resume or self.config.branch_from
        if trains and earlier and setting == "auto":
            setting = stored_precision(RunFolder(earlier).record(), device.type == "cuda")
        if trains:
            return training_precision(setting, device, self.hf_config)
        dtype = choose_dtype(setting, device)
        return Precision(dtype, dtype)

    def _warn_of_other_base(self) -> None:
        """Warn if an exported adapter's base model now has other weights than it was trained on."""
        if self.adapter is None or not (self.adapter / "lever_grpo.yaml").is_file():
            return
        trained_on = Export(self.adapter).models.get("model.name", {}).get(WEIGHTS)
        if trained_on and fingerprint(self.base).get(WEIGHTS, trained_on) != trained_on:
            console.warn(
                f"The adapter in {self.adapter} was trained on other weights than {self.base} "
                "holds now, so this is not the model that its run ended with."
            )


def _refuse_vision_settings(config: LanguageConfig) -> None:
    """Raise a `UserError` for a setting that only a vision-language model can use."""
    changed = {
        "tune_mm_llm=false": not config.tune_mm_llm,
        "tune_mm_vision=true": config.tune_mm_vision,
        "environment.images=true": config.environment.images,
        "media.size": config.media.size is not None,
    }
    for setting in filter(changed.get, changed):
        raise UserError(
            f"{setting} is for vision-language models, and {config.model.name} reads text."
        )

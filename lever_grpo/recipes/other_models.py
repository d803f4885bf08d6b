"""The memory of the models beside the policy: reward models, SAM2, a teacher.

It is counted from their configs, so a run and a dry run without weights come to the same plan.
"""

from typing import Any

import torch
import transformers

from lever_grpo.config.language import LanguageConfig
from lever_grpo.episodes.rewards.reward_model import TOKENS_AT_ONCE
from lever_grpo.models import pretrained
from lever_grpo.policies.language.activation_costs import layer_values
from lever_grpo.recipes.teacher_source import locate_teacher
from lever_grpo.runs.model_record import model_sources

_SAM_STRIDE = 4  # pixels, in its first and largest feature map
_SAM_MAPS = 14  # tensors of that map's size that its encoder holds at its peak


def other_models_bytes(config: LanguageConfig, is_gpu: bool) -> int:
    """Return those models' weights, with the activations of each one's largest pass."""
    total = 0
    trust = config.model.trust_remote_code
    text_models: list[tuple[str, Any]] = [
        (source.removeprefix("hf:"), transformers.AutoModelForSequenceClassification)
        for source in config.reward.functions
        if source.startswith("hf:")
    ]
    if config.teacher.name and not config.teacher.base_url:
        text_models.append((locate_teacher(config)[0], transformers.AutoModelForCausalLM))
    for name, auto_class in text_models:
        hf_config = pretrained.load("AutoConfig", name, trust_remote_code=trust)
        weights = _weight_count(auto_class.from_config, hf_config, trust_remote_code=trust)
        activations = TOKENS_AT_ONCE * layer_values(hf_config.get_text_config())
        total += (weights + activations) * (2 if is_gpu else 4)
    if "segmenter.name" in model_sources(config):
        segmenter = config.segmenter
        with pretrained.silence_warnings():  # of a checkpoint that is for video
            hf_config = pretrained.load("Sam2Config", segmenter.name)
        width = hf_config.vision_config.backbone_config.hidden_size
        activations = _SAM_MAPS * (segmenter.size // _SAM_STRIDE) ** 2 * width
        total += (_weight_count(transformers.Sam2Model, hf_config) + activations) * 4
    return total


def _weight_count(build: Any, hf_config: Any, **options: Any) -> int:
    with torch.device("meta"):
        return int(build(hf_config, **options).num_parameters())

"""Loading the teacher that the settings name: a model, a run's export, or a server's model."""

from pathlib import Path

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.episodes.teacher import LocalTeacher, ServedTeacher, Teacher
from lever_grpo.errors import UserError
from lever_grpo.models import pretrained
from lever_grpo.models.loading import load_frozen, locate
from lever_grpo.models.precision import Precision, choose_dtype
from lever_grpo.policies.language.policy import LanguagePolicy
from lever_grpo.rendering.renderer import Renderer


def locate_teacher(config: LanguageConfig) -> tuple[str, Path | None]:
    """Return a local teacher's base model, and its adapter's folder if it has one."""
    name = str(config.teacher.name)
    return locate(config, name, quiet=True) if Path(name).is_dir() else (name, None)


def load_teacher(config: LanguageConfig, renderer: Renderer, device: torch.device) -> Teacher:
    """Load the teacher for a policy that has this renderer, or refuse it."""
    if renderer.processor:
        raise UserError("A teacher reads text alone, so it can't teach a vision-language model.")
    if config.teacher.base_url:
        return ServedTeacher(config.teacher, renderer)
    base, adapter = locate_teacher(config)
    trust = config.model.trust_remote_code
    tokenizer = pretrained.load("AutoTokenizer", base, trust_remote_code=trust)
    LocalTeacher.check_vocabulary(str(config.teacher.name), tokenizer, renderer)
    dtype = choose_dtype(config.model.dtype, device)
    model = load_frozen(base, adapter, dtype, trust).to(device)
    policy = LanguagePolicy(model, renderer, config, Precision(dtype, dtype), trains=False)
    policy.calibrate()
    return LocalTeacher(policy, [base, *([str(adapter)] if adapter else [])])

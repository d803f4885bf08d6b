"""What lies behind each of a language model's scores: its functions' code, models and settings."""

from pathlib import Path

from lever_grpo.config.language import LanguageConfig
from lever_grpo.config.source_code import code_hash
from lever_grpo.core.rollouts import reward_name
from lever_grpo.episodes.rewards.combined import Rewards
from lever_grpo.models import pretrained


def graders(config: LanguageConfig, rewards: Rewards) -> dict[str, object]:
    """Describe the grader of the accuracy, of the reward and of each of its terms."""
    settings = rewards.settings
    terms = {reward_name(x): _grader(x, config, rewards) for x in settings.functions}
    weighted = [(terms[name], weight) for name, weight in rewards.weights.items() if weight]
    return {
        "accuracy": ([terms[name] for name in rewards.accuracy_names], settings.correct_at),
        "reward": sorted(weighted, key=str),
        **{f"terms/{name}": grader for name, grader in terms.items()},
    }


def _grader(source: str, config: LanguageConfig, rewards: Rewards) -> object:
    """Describe one entry of `reward.functions`."""
    name = reward_name(source)
    code = rewards.functions[name].code
    if source.startswith("hf:"):
        return pretrained.identity(source.removeprefix("hf:"))
    if source == "judge":
        return code.value.identity
    if source == "teacher":
        return name, code.value.teacher.identity
    if ":" in source and not source.startswith("lever_grpo."):
        return code_hash(source)
    if name == "environment":
        sources = [*config.environment.factories.values(), config.environment.agent]
        return sorted(map(code_hash, filter(None, sources)))
    if config.data.is_own_task and not rewards.functions[name].is_ours:
        return name, code_hash(config.data.kind)
    if config.data.kind in ("negative_points", "refine_mask"):
        model = config.segmenter.name
        weights = pretrained.identity(model) if Path(model).is_dir() else model
        # The IoU is named, since scores from before it was a factor must not pass for these.
        return (
            "negatives times iou" if name == "negatives" else name,
            weights,
            config.segmenter.size,
        )
    return name

"""The README.md of an export: what it is, how it scored, and the settings that made it."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from lever_grpo.core.estimates import format_score


def model_card(settings: Mapping[str, Any], about: Mapping[str, Any], is_local: bool) -> str:
    """Return a model card for the Hugging Face Hub. `is_local` says that the base is not on it."""
    is_selector = settings["task"] == "selector"
    metadata: dict[str, Any] = {"tags": ["lever-grpo", "grpo"]}
    if not is_selector:
        metadata["library_name"] = "peft" if settings["lora"]["r"] else "transformers"
        metadata |= {} if is_local else {"base_model": settings["model"]["name"]}
    subject = "A selector of in-context examples for" if is_selector else "A fine-tuning of"
    step = f", at step {about['step']}" if about.get("step") else ""
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {subject} {_as_text(settings['model']['name'])}",
        f"It was trained with lever-grpo from {about['date']}, up to the stage `{about['stage']}`"
        f"{step}. `lever_grpo.load` loads this folder.",
        *_merged_adapter(about),
        *_caveats(settings),
        *_scores(about),
        "## Settings",
        re.sub("(?m)^", "    ", yaml.safe_dump(dict(settings), sort_keys=False).rstrip()),
    ]
    return "\n\n".join(parts) + "\n"


def _merged_adapter(about: Mapping[str, Any]) -> list[str]:
    if not (rank := about.get("merged_rank")):
        return []
    return [
        f"It was trained as a LoRA adapter of rank {rank}, which is merged into these weights. "
        "The settings below describe the merged model, so they have no adapter or quantisation."
    ]


def _caveats(settings: Mapping[str, Any]) -> list[str]:
    """Say what plain `transformers` has to be given to behave as the run did."""
    if settings["task"] == "selector":
        return []
    sampling, environment = settings["sampling"], settings["environment"]
    needs = {
        "`model.generation_config = GenerationConfig.from_pretrained(THIS_FOLDER)`, since "
        "`transformers` gives an adapter its base's": settings["lora"]["r"],
        "the tokenizer, for its stop strings": sampling["stop"],
        "its base in NF4": settings["model"]["quantization"],
        "its presence and frequency penalties": sampling["presence_penalty"]
        or sampling["frequency_penalty"],
        "its tools and environment": environment["tools"] or environment["factory"],
        "its agent": environment.get("agent"),
    }
    needed = ", and ".join(filter(needs.get, needs))
    return [f"Outside lever-grpo, generation also needs {needed}."] if needed else []


def _scores(about: Mapping[str, Any]) -> list[str]:
    if not about.get("scores"):
        return []
    names = [name for name in next(iter(about["scores"].values())) if name != "examples"]
    rows = [["", *names, "test examples"], ["---"] * (len(names) + 2)]
    for entry, scores in about["scores"].items():
        rows.append([entry, *(format_score(scores[x], x) for x in names), str(scores["examples"])])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return ["## Scores", table, f"Scores are {_as_text(about['scored_by'])}."]


def _as_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|])", r"\\\1", text)

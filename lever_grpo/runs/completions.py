"""completions.jsonl: some of the groups that GRPO trained on, for people to read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image

from lever_grpo.config.language import Completions
from lever_grpo.core.rollouts import Prediction
from lever_grpo.core.steps import Step
from lever_grpo.data.files import write_jsonl
from lever_grpo.data.tables.json_files import parse_json
from lever_grpo.runs.settings_file import FORMAT_VERSION
from lever_grpo.tasks.protocol import Task

GroupLine = dict[str, Any]


def group_lines(step: Step, task: Task[Any], settings: Completions) -> list[GroupLine]:
    """Describe a step's first groups. They are in a shuffled order, so none is picked for looks."""
    lines = []
    for group, of_scored in [*zip(step.groups, step.advantages, strict=True)][: settings.groups]:
        example = group.example
        prompt, texts = task.texts(example, group.rollouts)
        advantages = iter(of_scored.tolist())
        samples = [
            {
                "completion": shortened(text, settings.max_characters),
                "reward": result.reward,
                "advantage": None if result.reward is None else next(advantages),
                "terms": dict(result.terms),
                "correct": result.correct,
                "length": rollout.chosen_count,
                "truncated": rollout.truncated,
                **({"logged": dict(result.extras)} if result.extras else {}),
                **({"drawing": task.drawing(example, rollout)} if task.draws_answers else {}),
            }
            for text, rollout, result in zip(texts, group.rollouts, group.results, strict=True)
        ]
        about = {"format_version": FORMAT_VERSION, "step": step.number, "task": example.task}
        about |= {"example": example.id, **task.source(example)}
        prompt = shortened(prompt, settings.max_characters)
        lines.append(about | {"prompt": prompt, "samples": samples})
    return lines


def append_groups(path: Path, lines: list[GroupLine], max_mb: float) -> None:
    """Add a step's groups. While the file is too large, drop every other step between its ends."""
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    while path.stat().st_size > max_mb * 1e6:
        lines = read_groups(path)
        if not (dropped := sorted({line["step"] for line in lines})[1:-1:2]):
            return
        write_jsonl(path, (line for line in lines if line["step"] not in dropped))


def rewind_groups(path: Path, step: int) -> None:
    """Drop the groups after a step, since a resumed run makes them again."""
    if path.exists():
        write_jsonl(path, [line for line in read_groups(path) if line["step"] <= step])


def read_groups(path: Path) -> list[GroupLine]:
    """Return the file's groups, without a last one that a crash has cut short."""
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [parse_json(line.decode(), path) for line in whole_lines]


def table_rows(lines: list[GroupLine], task: Task[Any]) -> list[dict[str, Any]]:
    """Lay groups out with a row for each sample, and a column for each term and logged value."""
    return [
        {"group": number}
        | {name: value for name, value in line.items() if name not in ("format_version", "samples")}
        | {name: value for name, value in sample.items() if not isinstance(value, dict)}
        | {f"terms/{name}": value for name, value in sample["terms"].items()}
        | {f"logged/{name}": value for name, value in sample.get("logged", {}).items()}
        | ({"picture": drawn_sample(line, sample, task)[0]} if "drawing" in sample else {})
        for number, line in enumerate(lines)
        for sample in line["samples"]
    ]


def drawn_sample(line: GroupLine, sample: Mapping[str, Any], task: Task[Any]) -> list[Image]:
    """Return the picture of a sample's answer, if the task draws its answers."""
    if "drawing" not in sample:
        return []
    prediction = Prediction(line["example"], line["task"], [], {}, sample["drawing"])
    return task.pictures(task.train[prediction.id], prediction)


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text that has more characters than the limit."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-(limit // 2) :]}"

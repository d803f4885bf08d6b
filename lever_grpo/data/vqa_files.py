"""VQAv2's and OK-VQA's files as they are published: questions, annotations, and COCO's images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lever_grpo.data.json_files import read_json
from lever_grpo.data.records import Record
from lever_grpo.errors import UserError


def vqa_records(path: Path, labelled: bool, root: str | None) -> Iterator[Record] | None:
    """None unless `path` is a questions file. Its annotations are found beside it, by name."""
    if not (path.name.endswith("_questions.json") and "OpenEnded_" in path.name):
        return None
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("questions"), list):
        return None
    return _records(path, document, _answers(path) if labelled else {}, root)


def _records(
    path: Path, document: dict[str, Any], answers: dict[Any, Any], root: str | None
) -> Iterator[Record]:
    part = str(document.get("data_subtype")).replace("test-dev", "test")
    inside = f"{part}/" if (Path(root or path.parent).expanduser() / part).is_dir() else ""
    for number, entry in enumerate(document["questions"], 1):
        entry = entry if isinstance(entry, dict) else {}
        fields = {
            "question": entry.get("question"),
            "answers": answers.get(str(entry.get("question_id"))),
            "image": f"{inside}COCO_{part}_{entry.get('image_id')!s:0>12}.jpg",
        }
        yield Record(f"{path}, question {number}", fields, file=path)


def _answers(questions: Path) -> dict[str, Any]:
    name = questions.name.replace("OpenEnded_", "").replace("_questions.", "_annotations.")
    path = questions.with_name(name)
    try:
        entries = read_json(path)["annotations"]
        return {str(one["question_id"]): one["answers"] for one in entries}
    except (KeyError, TypeError):
        raise UserError(
            f"{path}: expected annotations, each with question_id and answers."
        ) from None

"""Reading VQAv2 and OK-VQA as they are published: questions, annotations and COCO's images."""

from pathlib import Path
from typing import Any

from lever_grpo.data.records import Record
from lever_grpo.data.tables.json_files import read_json
from lever_grpo.errors import UserError


def vqa_records(
    labelled: bool, root: str | None, encoding: str | None, path: Path
) -> list[Record] | None:
    """Return the records of a VQA questions file, or None if `path` is not one.

    If `labelled`, the answers come from the annotations file beside it. Images are looked for under
    `root`, or else beside the file.
    """
    if not (path.name.endswith("_questions.json") and "OpenEnded_" in path.name):
        return None
    document = read_json(path, encoding)
    if not isinstance(document, dict) or not isinstance(document.get("questions"), list):
        return None
    answers, records = _read_answers(path, encoding) if labelled else {}, []
    subtype = str(document.get("data_subtype")).replace("test-dev", "test")
    folder = f"{subtype}/" if (Path(root or path.parent).expanduser() / subtype).is_dir() else ""
    for number, entry in enumerate(document["questions"], 1):
        entry = entry if isinstance(entry, dict) else {}
        fields = {
            "question": entry.get("question"),
            "answers": answers.get(str(entry.get("question_id"))),
            "image": f"{folder}COCO_{subtype}_{entry.get('image_id')!s:0>12}.jpg",
        }
        records.append(Record(f"{path}, question {number}", fields, file=path))
    return records


def _read_answers(questions: Path, encoding: str | None) -> dict[str, Any]:
    """Return the answers by question id, from the annotations file beside a questions file."""
    name = questions.name.replace("OpenEnded_", "").replace("_questions.", "_annotations.")
    path = questions.with_name(name)
    try:
        entries = read_json(path, encoding)["annotations"]
        return {str(entry["question_id"]): entry["answers"] for entry in entries}
    except (KeyError, TypeError):
        message = f"{path}: expected annotations, each with question_id and answers."
        raise UserError(message) from None

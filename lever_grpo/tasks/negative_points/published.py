"""COCO's instance files and ReasonSeg's folders, as records of an image, a phrase and a mask."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lever_grpo.data.json_files import has_a_row_a_line, read_json
from lever_grpo.data.records import Record
from lever_grpo.errors import UserError

_PHOTOS = (".jpg", ".jpeg", ".png")


def collection_records(path: Path, root: str | None) -> list[Record] | None:
    """None for a path that is neither."""
    if path.is_dir():
        photos = {one.stem: one for one in path.iterdir() if one.suffix.lower() in _PHOTOS}
        notes = [one for one in sorted(path.glob("*.json")) if not one.name.startswith(".")]
        if any(one.stem in photos for one in notes):
            return [
                _reason_seg(one, photos.get(one.stem, one.with_suffix(".jpg"))) for one in notes
            ]
        return collection_records(notes[0], root) if len(notes) == 1 else None
    if path.suffix.lower() != ".json" or not path.is_file() or has_a_row_a_line(path):
        return None
    document = read_json(path)
    if not isinstance(document, dict) or not {"annotations", "categories"} <= set(document):
        return None
    try:
        return list(_coco(path, document, Path(root or path.parent).expanduser()))
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is of a wrong type"
        raise UserError(f"{path}: not a whole COCO instance file; {cause}.") from None


def _reason_seg(path: Path, photo: Path) -> Record:
    note = read_json(path)
    note = note if isinstance(note, dict) else {}
    text = note.get("text")
    phrase = text[0] if isinstance(text, list) and text else text  # the rest reword it
    fields = {"image": photo.name, "phrase": phrase, "shapes": note.get("shapes")}
    return Record(str(path), fields, file=path)


def _coco(path: Path, document: dict[str, Any], root: Path) -> Iterator[Record]:
    """A class that occurs once in an image needs no more words than its name."""
    names = {one["id"]: one["name"] for one in document["categories"]}
    files = {one["id"]: one["file_name"] for one in document["images"]}
    sizes = {one["id"]: [one.get("height"), one.get("width")] for one in document["images"]}
    instances = defaultdict(list)
    for one in document["annotations"]:
        instances[one["image_id"], one["category_id"]].append(one)
    part = re.sub(r"^instances_", "", path.stem)  # as in annotations/instances_val2017.json
    first = next(iter(files.values()), "")
    places = (".", "images", part, f"../{part}", f"../images/{part}")
    folder = next((place for place in places if (root / place / first).is_file()), ".")
    for (image, category), [one, *others] in instances.items():
        if not others and one.get("iscrowd") in (None, 0, "0", ""):
            fields = {
                "image": f"{folder}/{files[image]}",
                "phrase": names[category],
                "mask": one["segmentation"],
            }
            if isinstance(fields["mask"], list) and all(sizes[image]):
                fields["mask"] = {"polygons": fields["mask"], "size": sizes[image]}
            yield Record(f"{path}, annotation {one.get('id')}", fields, file=path)

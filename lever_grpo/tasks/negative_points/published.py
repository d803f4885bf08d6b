"""Reading COCO instance files and ReasonSeg folders as records of an image, a phrase and a mask."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lever_grpo.data.records import Record
from lever_grpo.data.tables.json_files import is_json_lines, read_json
from lever_grpo.errors import UserError

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


def collection_records(path: Path, root: str | None, encoding: str | None) -> list[Record] | None:
    """Read a COCO or LVIS instance file or a ReasonSeg folder, or else return None.

    `root` is where to look for COCO's images, by default the file's own folder.
    """
    if path.is_dir():
        images = {
            file.stem: file for file in path.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES
        }
        files = [file for file in sorted(path.glob("*.json")) if not file.name.startswith(".")]
        if any(file.stem in images for file in files):
            return [_reason_seg_record(file, images.get(file.stem), encoding) for file in files]
        return collection_records(files[0], root, encoding) if len(files) == 1 else None
    if path.suffix.lower() != ".json" or not path.is_file() or is_json_lines(path, encoding):
        return None
    document = read_json(path, encoding)
    if not isinstance(document, dict) or not {"annotations", "categories"} <= set(document):
        return None
    try:
        return list(_coco_records(path, document, Path(root or path.parent).expanduser()))
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is of a wrong type"
        raise UserError(f"{path}: not a whole COCO instance file; {cause}.") from None


def _reason_seg_record(path: Path, image: Path | None, encoding: str | None) -> Record:
    """Read one ReasonSeg annotation file. Without `image`, its image is taken to be a `.jpg`."""
    annotation = read_json(path, encoding)
    annotation = annotation if isinstance(annotation, dict) else {}
    text = annotation.get("text")
    phrase = text[0] if isinstance(text, list) and text else text  # the rest reword it
    image = image or path.with_suffix(".jpg")
    fields = {"image": image.name, "phrase": phrase, "shapes": annotation.get("shapes")}
    return Record(str(path), fields, file=path)


def _coco_records(path: Path, document: dict[str, Any], root: Path) -> Iterator[Record]:
    """Yield a record for each COCO object that is the only one of its category in its image.

    The category's name is then enough of a phrase to identify it. Crowds are left out.
    """
    is_lvis = any("coco_url" in x and "file_name" not in x for x in document["images"])
    names = {
        category["id"]: category["name"].replace("_", " ") if is_lvis else category["name"]
        for category in document["categories"]
    }
    images = document["images"]
    files = {
        x["id"]: "/".join(x["coco_url"].split("/")[-2:]) if is_lvis else x["file_name"]
        for x in images
    }
    # LVIS says of which categories an image has more instances than are annotated.
    partly = {(x["id"], y) for x in images for y in x.get("not_exhaustive_category_ids", ())}
    sizes = {image["id"]: [image.get("height"), image.get("width")] for image in images}
    instances = defaultdict(list)
    for annotation in document["annotations"]:
        instances[annotation["image_id"], annotation["category_id"]].append(annotation)
    split = re.sub(r"^instances_", "", path.stem)  # as in annotations/instances_val2017.json
    first = next(iter(files.values()), "")
    candidates = (".", "images", split, f"../{split}", f"../images/{split}", "..")
    folder = next((name for name in candidates if (root / name / first).is_file()), ".")
    for (image_id, category_id), [annotation, *others] in instances.items():
        is_alone = not others and (image_id, category_id) not in partly
        if is_alone and annotation.get("iscrowd") in (None, 0, "0", ""):
            fields = {"image": f"{folder}/{files[image_id]}", "phrase": names[category_id]}
            mask, size = annotation["segmentation"], sizes[image_id]
            if isinstance(mask, list) and all(size):
                mask = {"polygons": mask, "size": size}
            where = f"{path}, annotation {annotation.get('id')}"
            yield Record(where, fields | {"mask": mask}, file=path)

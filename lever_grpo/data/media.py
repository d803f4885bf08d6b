"""Finding the images or the video that a row names."""

from functools import cache
from pathlib import Path
from typing import Any

from lever_grpo.data.cells import parse_cell
from lever_grpo.data.clips import VideoClip, clip_of
from lever_grpo.data.limits import MAX_IMAGES
from lever_grpo.data.pictures import Picture, picture_of
from lever_grpo.data.records import Record, column_key, find_columns
from lever_grpo.runtime import console

Medium = Picture | VideoClip
COLUMNS = ("image", "images", "video", "videos")
_warn_once = cache(console.warn)


def media_of(record: Record, root: str | None, legacy: bool = False) -> tuple[Medium, ...]:
    """Return the images or the one video in a record's media columns.

    Paths are relative to `root`, or else to the record's file. The files are found here, and
    decoded later. Raises ValueError, with the cause, for a bad row. With `legacy`, that includes
    one whose entries are objects such as verl's.
    """
    if not find_columns(tuple(record.fields), COLUMNS):
        return ()
    cells = {column_key(name): value for name, value in record.fields.items()}
    image, images, video, videos = (_as_list(parse_cell(cells.get(name))) for name in COLUMNS)
    # `video` as a list is one clip's frames, unless it holds a single video file.
    is_file = len(video) == 1 and not _is_image_name(video[0])
    clips = videos or (video if is_file else [video] if video else [])
    images = images or image
    if len(clips) > 1 or (clips and images):
        raise ValueError("a row can hold images or one video, and this has more")
    if len(images) > MAX_IMAGES:
        raise ValueError(f"it has {len(images)} images, and the limit is {MAX_IMAGES}")
    folder = record.folder(root)
    fps = cells.get("fps")
    if not legacy:
        images = [_unwrap(entry, "image")[0] for entry in images]
        if clips:
            source, own_fps = _unwrap(clips[0], "video")
            clips, fps = [source], fps if own_fps is None else own_fps
    pictures = [picture_of(source, folder) for source in images]
    return (*pictures, *(clip_of(source, folder, fps) for source in clips))


def _unwrap(entry: Any, kind: str) -> tuple[Any, Any]:
    """Return the source and any frame rate in an entry such as {"video": "a.mp4", "fps": 1}.

    Any other entry is its own source.
    """
    if not isinstance(entry, dict) or entry.get(kind) is None:
        return entry, None
    options = {key: value for key, value in entry.items() if value is not None}
    source = options.pop(kind)
    if options.keys() & {"video_start", "video_end"}:
        raise ValueError("video_start and video_end are not applied. Cut the clip itself")
    # For a file, `fps` is how often to take a frame, which the settings decide.
    fps = options.pop("fps", None) if isinstance(source, list) else None
    if unused := sorted(options.keys() - {"type", "bytes", "path"}):
        _warn_once(
            f"The rows' {kind} entries set {', '.join(unused)}, which is not applied. "
            "media.size and media.seconds_per_frame decide what the model sees."
        )
    return options.get("bytes") or source, fps


def paths_of(media: tuple[Medium, ...]) -> dict[str, Any]:
    """Return the paths of a row's media, as its `video` or `images` column would hold them."""
    match media:
        case (VideoClip(source=Path() as path),):
            return {"video": str(path)}
        case (VideoClip(source=tuple() as frames),):
            return {"video": [str(frame.path) for frame in frames]}
    paths = [str(medium.path) for medium in media if isinstance(medium, Picture)]
    return {"images": paths} if paths else {}


def media_columns(media: tuple[Medium, ...]) -> dict[str, Any]:
    """Return a row's `image`, `images` and `video` arguments for the user's functions.

    The images are Pillow's, as under TRL. Each is decoded only if a function looks at its pixels.
    """
    images = [medium.open() for medium in media if isinstance(medium, Picture)]
    video = paths_of(media).get("video")
    return {"image": next(iter(images), None), "images": images, "video": video}


def _is_image_name(value: Any) -> bool:
    return str(value)[-5:].lower().endswith((".jpg", ".jpeg", ".png", ".bmp", ".webp"))


def _as_list(value: Any) -> list[Any]:
    """Return a cell's items: none if it is empty, and one if it is no list."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]

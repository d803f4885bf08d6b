"""Finding the images or the videos that a row names."""

from pathlib import Path
from typing import Any

from lever_grpo.config.schema import Data
from lever_grpo.data.clips import VideoClip, clip_of
from lever_grpo.data.limits import MAX_IMAGES
from lever_grpo.data.omissions import report_omission, warn_once
from lever_grpo.data.pictures import Picture, picture_of
from lever_grpo.data.records import Record, column_key, find_columns
from lever_grpo.data.tables.cells import parse_cell

Medium = Picture | VideoClip
COLUMNS = ("image", "images", "video", "videos")


def media_of(record: Record, data: Data) -> tuple[Medium, ...]:
    """Return the images or the videos in a record's media columns.

    Paths are relative to `data.media_root`, or else to the record's file. The files are found here,
    and decoded later. Raises ValueError, with the cause, for a bad row.
    """
    if not find_columns(tuple(record.fields), COLUMNS):
        return ()
    cells = {column_key(name): value for name, value in record.fields.items()}
    image, images, video, videos = (as_list(cells.get(name)) for name in COLUMNS)
    # `video` as a list is one clip's frames, unless it holds video files.
    is_frames = any(map(_is_image_name, video)) or (len(video) > 1 and not _is_video_name(video[0]))
    video = [video] if is_frames else video
    if (image and images and image[0] not in images) or (video and videos and video != videos):
        report_omission(
            data, record.where, "it has media in two columns, and only the plural one is read."
        )
    images, clips = images or image, videos or video
    if clips and images:
        raise ValueError("a row can hold images or videos, and this has both")
    if len(images or clips) > MAX_IMAGES:
        raise ValueError(f"it has {len(images or clips)} media, and the limit is {MAX_IMAGES}")
    folder = record.folder(data.media_root)
    if images:
        return tuple(picture_of(_unwrap(x, "image", record)[0], folder) for x in images)
    sources = (_unwrap(entry, "video", record) for entry in clips)
    return tuple(clip_of(source, folder, fps or cells.get("fps")) for source, fps in sources)


def _unwrap(entry: Any, kind: str, record: Record) -> tuple[Any, Any]:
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
    if unused := sorted(options.keys() - {"type", "bytes", "path", "url"}):
        warn_once(
            record.where,
            f"its {kind} sets {', '.join(unused)}, which is not applied. The whole file is shown, "
            "as media.size and media.seconds_per_frame decide.",
        )
    return options.get("bytes") or source, fps


def paths_of(media: tuple[Medium, ...]) -> dict[str, Any]:
    """Return the paths of a row's media, as its media columns would hold them."""
    match media:
        case (VideoClip(source=Path() as path),):
            return {"video": str(path)}
        case (VideoClip(source=tuple() as frames),):
            return {"video": [str(frame.path) for frame in frames]}
        case (VideoClip(), *_):
            return {"videos": [paths_of((clip,))["video"] for clip in media]}
    paths = [str(medium.path) for medium in media if isinstance(medium, Picture)]
    return {"images": paths} if paths else {}


def media_columns(media: tuple[Medium, ...]) -> dict[str, Any]:
    """Return a row's `image`, `images`, `video` and `videos` for the user's functions.

    The images are Pillow's, as under TRL. Each is decoded only if a function looks at its pixels.
    """
    images = [medium.open() for medium in media if isinstance(medium, Picture)]
    videos = [paths_of((x,))["video"] for x in media if isinstance(x, VideoClip)]
    first = {"image": next(iter(images), None), "video": next(iter(videos), None)}
    return first | {"images": images, "videos": videos}


def _is_image_name(value: Any) -> bool:
    return str(value)[-5:].lower().endswith((".jpg", ".jpeg", ".png", ".bmp", ".webp"))


def _is_video_name(value: Any) -> bool:
    return str(value)[-5:].lower().endswith((".mp4", ".mov", ".mkv", ".avi", ".webm"))


def as_list(cell: Any) -> list[Any]:
    """Return a cell's items: none if it is empty, and one if it is no list."""
    value = parse_cell(cell)
    if value is None or isinstance(value, float) or (isinstance(value, str) and not value.strip()):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]

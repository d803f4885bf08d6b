"""The report's examples: test ones that got better, worse or neither, and training groups."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from lever_grpo.core.rollouts import SAMPLES, Prediction
from lever_grpo.runs.completions import GroupLine, drawn_sample, shortened
from lever_grpo.tasks.protocol import Task

_EXAMPLES_PER_CHANGE = {"better": 4, "worse": 3, "the same": 2}
_MAX_PICTURES, _THUMBNAIL_SIZE, _MAX_CHARACTERS = 8, 320, 1500
_GROUPS_PER_STEP = 2
_HIDDEN_PREFIXES = ("mask", "marks", "overlap", "negatives", "image", "video", SAMPLES)


@dataclass(frozen=True)
class Panel:
    """The texts and pictures shown for one prediction, or those that several have in common."""

    fields: dict[str, str]
    pictures: list[str]  # as data: URLs
    reward: float | None = None


@dataclass(frozen=True)
class ExampleCard:
    """A test example in the report, with the prediction of each stage side by side."""

    change: str  # "better", "worse" or "the same"
    common: Panel  # what is the same at every stage
    panels: list[Panel]  # the rest, for each stage


def pick_examples(task: Task[Any], by_stage: Sequence[list[Prediction]]) -> list[ExampleCard]:
    """Pick a few test examples whose reward rose, fell or stayed in the last stage.

    `by_stage` has each stage's predictions of the test data. The first examples of each
    kind in that shuffled data are taken, so none is picked for its looks.
    """
    remaining, cards = dict(_EXAMPLES_PER_CHANGE), []
    for example, *predictions in zip(task.test, *by_stage, strict=True):
        if all(prediction.scores for prediction in predictions):
            before, after = predictions[-2:][0], predictions[-1]
            gain = after.scores["reward"] - before.scores["reward"]
            change = "better" if gain > 1e-3 else "worse" if gain < -1e-3 else "the same"
            if remaining[change]:
                remaining[change] -= 1
                panels = [_make_panel(task, example, prediction) for prediction in predictions]
                cards.append(_make_card(change, panels))
    return sorted(cards, key=lambda card: list(_EXAMPLES_PER_CHANGE).index(card.change))


def pick_groups(task: Task[Any], lines: Sequence[GroupLine]) -> list[GroupLine]:
    """Pick the first groups of the earliest and the latest step written down, and draw them."""
    steps = dict.fromkeys(line["step"] for line in [*lines[:1], *lines[-1:]])
    by_step = ([line for line in lines if line["step"] == step] for step in steps)
    picked = [line for of_step in by_step for line in of_step[:_GROUPS_PER_STEP]]
    for line in picked:
        shown: dict[str, Any] = {
            name: line[name] for name in ("row", "id", "truth") if name in line
        }
        texts = {name: _format_value(x) for name, x in shown.items() if not isinstance(x, dict)}
        line["source"] = Panel(texts, [])
        for sample in line["samples"]:
            sample["pictures"] = _data_urls(partial(drawn_sample, line, sample, task))
    return picked


def _make_panel(task: Task[Any], example: Any, prediction: Prediction) -> Panel:
    """Return the details, pictures and reward of one prediction, ready for the page."""
    names = [name for name in prediction.details if not name.startswith(_HIDDEN_PREFIXES)]
    fields = {name: _format_value(prediction.details[name]) for name in names}
    pictures = _data_urls(partial(task.pictures, example, prediction))
    return Panel(fields, pictures, prediction.scores["reward"])


def _data_urls(draw: Callable[[], Sequence[Image.Image]]) -> list[str]:
    try:
        return list(map(_data_url, draw()[:_MAX_PICTURES]))
    except (ValueError, OSError):  # a file that has gone since is no reason to lose the report
        return []


def _make_card(change: str, panels: list[Panel]) -> ExampleCard:
    """Build an example's card, moving what all its panels share, bar the output, to `common`."""
    first = panels[0]
    shared = {
        name: value
        for name, value in first.fields.items()
        if name != "output" and all(panel.fields.get(name) == value for panel in panels)
    }
    same_pictures = all(panel.pictures == first.pictures for panel in panels)
    differing = [
        Panel(
            {name: value for name, value in panel.fields.items() if name not in shared},
            [] if same_pictures else panel.pictures,
            panel.reward,
        )
        for panel in panels
    ]
    return ExampleCard(change, Panel(shared, first.pictures if same_pictures else []), differing)


def _format_value(value: object) -> str:
    """Format a prediction's detail as text, and cut out its middle if it is too long."""
    if isinstance(value, list) and all(isinstance(item, list) for item in value):
        value = "\n".join(" → ".join(map(str, item)) for item in value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return shortened(text, _MAX_CHARACTERS)


def _data_url(picture: Image.Image) -> str:
    """Shrink a picture in place to a thumbnail, and return it as a JPEG `data:` URL."""
    picture.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    picture.save(buffer := io.BytesIO(), "jpeg", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

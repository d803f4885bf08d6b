"""The negative-points task: the policy prompts a frozen SAM2 to segment an object.

An answer has a box, points on the object, and negative points where the mask would spill over.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.drawing import cached_sample_data
from lever_grpo.tasks.negative_points import masks, pictures, rows, sample_data
from lever_grpo.tasks.negative_points.answers import Marks, Notation
from lever_grpo.tasks.negative_points.published import collection_records
from lever_grpo.tasks.negative_points.scoring import TERMS, Scorer
from lever_grpo.tasks.negative_points.segmenter import Sam2
from lever_grpo.tasks.negative_points.targets import target


def make_spec(config: LanguageConfig, device: torch.device) -> TaskSpec:
    """Return the spec of the negative-points task, whose SAM2 runs on `device`."""
    notation = Notation(config.segmenter.coordinates)
    scorer = Scorer(Sam2(config.segmenter, config.media.cache_gb, device), notation)
    return TaskSpec(
        headers=(*rows.PHRASE_COLUMNS, "image", "mask"),
        row=partial(rows.row, notation),
        special=partial(
            collection_records, root=config.data.media_root, encoding=config.data.encoding
        ),
        sample_data=partial(
            cached_sample_data, config.cache_dir, sample_data.NAME, sample_data.draw
        ),
        rewards={name: partial(scorer.reward, name) for name in TERMS},
        baselines={"constant_box": partial(_constant_box_baseline, notation)},
        target=partial(target, scorer),
        details=scorer.details,
        metrics=metrics,
        headline=(
            *("gIoU", "cIoU", "gIoU_without_negatives", "cIoU_without_negatives"),
            *("negatives/per_answer", "negatives/in_confusion", "negatives/in_object"),
        ),
        predicted=partial(pictures.save_prediction, scorer),
        illustrate=pictures.draw_prediction,
        shown_truth=lambda row: row.columns["mask"],
    )


def _constant_box_baseline(
    notation: Notation, split: Sequence[ChatRow]
) -> Callable[[ChatRow], str]:
    """Return a baseline that always answers with the median of the split's true boxes."""
    boxes = [masks.bounding_box(masks.decode(row.columns["mask"])) for row in split]
    marks = Marks(tuple(np.median(boxes, axis=0).tolist()))
    return lambda row: notation.write(marks, row)


def metrics(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Return gIoU (the mean IoU), cIoU (total intersection over total union), and point counts.

    Both IoUs are given with and without the answers' negative points.
    """

    def column(name: str) -> np.ndarray:
        return np.array([prediction.details[name] for prediction in predictions])

    metrics = {}
    for suffix in ("", "_without_negatives"):
        intersections, unions = column(f"overlap{suffix}").T
        metrics[f"gIoU{suffix}"] = float((intersections / unions).mean())
        metrics[f"cIoU{suffix}"] = float(intersections.sum() / unions.sum())
    count, in_confusion, in_object = column("negatives").sum(0).tolist()
    return metrics | {
        "negatives/per_answer": count / len(predictions),
        "negatives/in_confusion": in_confusion / max(count, 1),
        "negatives/in_object": in_object / max(count, 1),
    }

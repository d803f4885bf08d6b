"""The mask-refinement task: the policy corrects SAM2's first mask with negative points.

The first mask comes from a rough box, such as a detector's, so it often takes in too much.
"""

from functools import partial

import torch

from lever_grpo.config.language import LanguageConfig
from lever_grpo.tasks.chat.spec import TaskSpec
from lever_grpo.tasks.drawing import cached_sample_data
from lever_grpo.tasks.negative_points import metrics, pictures
from lever_grpo.tasks.negative_points.published import collection_records
from lever_grpo.tasks.negative_points.rows import PHRASE_COLUMNS
from lever_grpo.tasks.negative_points.segmenter import Sam2
from lever_grpo.tasks.refine_mask import baselines, rows, sample_data
from lever_grpo.tasks.refine_mask.first_mask import before_and_after
from lever_grpo.tasks.refine_mask.scoring import PointsNotation, RefinementScorer


def make_spec(config: LanguageConfig, device: torch.device) -> TaskSpec:
    """Return the spec of the mask-refinement task, whose SAM2 runs on `device`."""
    segmenter = Sam2(config.segmenter, config.media.cache_gb, device)
    scorer = RefinementScorer(segmenter, PointsNotation(config.segmenter.coordinates))
    return TaskSpec(
        headers=(*PHRASE_COLUMNS, "image", "mask"),
        row=partial(rows.row, scorer, config.segmenter),
        special=partial(
            collection_records, root=config.data.media_root, encoding=config.data.encoding
        ),
        sample_data=partial(
            cached_sample_data, config.cache_dir, sample_data.NAME, sample_data.draw
        ),
        rewards={name: partial(scorer.reward, name) for name in ("gain", "negatives", "valid")},
        baselines={
            "random_points": partial(baselines.random_points, scorer),
            "fixed_points": partial(baselines.fixed_points, scorer),
        },
        target=scorer.target,
        details=scorer.details,
        metrics=metrics,
        headline=(
            *("terms/gain", "gIoU", "gIoU_without_negatives"),
            *("negatives/per_answer", "negatives/in_confusion", "negatives/in_object"),
        ),
        predicted=partial(pictures.save_prediction, scorer),
        illustrate=before_and_after,
        shown_truth=lambda row: row.columns["mask"],
    )

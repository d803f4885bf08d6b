"""What negative points can do for SAM2, given the true box and points. No policy is involved.

    python benchmarks/negatives_gain.py [DATA]

"Placed" are the two deepest points of the confusion region. "Chosen" are those of SFT's targets,
which keep a point only if it raises the IoU against the true mask.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from runs import format_interval

from lever_grpo.config.files import default_cache_dir
from lever_grpo.config.media import Segmenter
from lever_grpo.config.schema import Data
from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.records import BadRows, Record
from lever_grpo.data.tables.sources import read_table
from lever_grpo.tasks.drawing import cached_sample_data
from lever_grpo.tasks.negative_points import masks, rows, sample_data
from lever_grpo.tasks.negative_points.answers import Notation
from lever_grpo.tasks.negative_points.published import collection_records
from lever_grpo.tasks.negative_points.scoring import Scorer, Truth
from lever_grpo.tasks.negative_points.segmenter import Sam2
from lever_grpo.tasks.negative_points.targets import target

NOTATION = Notation("unit")
DATA = Data.model_construct(**dict.fromkeys(Data.model_fields))


def ious(scorer: Scorer, row: ChatRow) -> list[float]:
    """Return SAM2's IoU x 100 with no negative points, with placed ones and with chosen ones."""
    chosen = NOTATION.read(target(scorer, row), row)
    bare = replace(chosen, negatives=())
    confusion = scorer.mask(row, bare) & ~Truth.of(row).decoded()[0]
    placed = replace(bare, negatives=tuple(masks.deepest_points(confusion, 2)))
    answers = [NOTATION.write(marks, row) for marks in (bare, placed, chosen)]
    return [100 * scorer.assess(row, answer).iou for answer in answers]


def main() -> None:
    """Print the mean IoU without negatives, and what each kind of negative adds."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="the sample data's test scenes by default")
    if source := parser.parse_args().data:
        records = read_table(
            source, "test", (), BadRows(False), lambda path: collection_records(path, None, None)
        )
    else:
        drawn = cached_sample_data(default_cache_dir(), sample_data.NAME, sample_data.draw, 0)
        records = [Record("", fields) for fields in drawn["test"]]
    settings = Segmenter(name="facebook/sam2.1-hiera-tiny", size=512, coordinates="unit")
    scorer = Scorer(Sam2(settings, 0.1, torch.device("cpu")), NOTATION)
    results = [ious(scorer, rows.row(NOTATION, record, DATA, True)) for record in records]
    bare, placed, chosen = np.array(results).T[:, None]
    print(f"{len(results)} objects. IoU x 100 without negatives: {format_interval(bare)}.")
    placed_gain, chosen_gain = format_interval(placed - bare), format_interval(chosen - bare)
    print(f"Placed negatives add {placed_gain}, and chosen {chosen_gain}.")
    print(f"{(chosen > bare).mean():.0%} of the targets have a negative.")


if __name__ == "__main__":
    main()

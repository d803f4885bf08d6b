"""Reading an answer of negative points alone, and scoring it against the first mask."""

import json
from dataclasses import replace

from lever_grpo.data.chat.conversations import ChatRow
from lever_grpo.data.pictures import Picture
from lever_grpo.tasks.negative_points.answers import Marks, Notation, answer_json, parse_points
from lever_grpo.tasks.negative_points.scoring import Assessment, Scorer
from lever_grpo.tasks.negative_points.targets import with_helpful_negatives
from lever_grpo.tasks.refine_mask.first_mask import FirstMask


class PointsNotation(Notation):
    """The text format of answers: a list of negative points, which join the row's rough box."""

    @property
    def instruction(self) -> str:
        return (
            "The purple mask should cover the object alone. List points where it spills over as "
            f"<answer>[[x, y]]</answer>, {self.range}.\n"
        )

    def write(self, marks: Marks, row: ChatRow) -> str:
        return f"<answer>{json.dumps(self.rounded(marks, row)['negative_points'])}</answer>"

    def read(self, text: str, row: ChatRow) -> Marks | None:
        try:
            points = parse_points(answer_json(text), self.extent(row))
        except (ValueError, TypeError, RecursionError):
            return None
        return replace(FirstMask.of(row).marks, negatives=points)


class RefinementScorer(Scorer):
    """A scorer for which an answer that is not valid leaves the first mask as it is."""

    def picture(self, row: ChatRow) -> Picture:
        return FirstMask.of(row).original

    def assess(self, row: ChatRow, answer: str) -> Assessment:
        if marks := self.notation.read(answer, row):
            return self.assess_marks(row, marks)
        return replace(self.assess_marks(row, FirstMask.of(row).marks), marks=None)

    def target(self, row: ChatRow) -> str:
        """Write a row's SFT answer: the deepest points of the confusion region that raise IoU."""
        return with_helpful_negatives(self, row, FirstMask.of(row).marks)

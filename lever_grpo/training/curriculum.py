"""Curricula, which decide the examples that an epoch may use."""

import math

import numpy as np

from lever_grpo.config.algorithm import Curriculum, EasyToHard, PositiveFirst


def measures_first(curriculum: Curriculum) -> bool:
    """Say whether a curriculum needs every example's success before the first step."""
    return isinstance(curriculum, PositiveFirst | EasyToHard)


def eligible(curriculum: Curriculum, success: np.ndarray, epoch: int) -> np.ndarray:
    """Return the indices of the examples that this epoch may use, of which there is at least one.

    `success` holds each example's share of correct rollouts.
    """
    match curriculum:
        case PositiveFirst() if epoch < curriculum.epochs and success.any():
            return np.flatnonzero(success)
        case EasyToHard() if epoch < curriculum.epochs:
            start = curriculum.start_share
            share = start + (1 - start) * epoch / curriculum.epochs
            return np.argsort(-success, kind="stable")[: math.ceil(share * len(success))]
    return np.arange(len(success))

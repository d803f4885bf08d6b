"""Run folders with chosen scores, as training would have left them."""

from functools import cache

from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.files import write_jsonl
from lever_grpo.runs.folder import RunFolder, RunSource
from tests.support.commands import composed

START, EXAMPLES = 40, 400
_composed = cache(composed)


def write_arm(
    sweep, arm, accuracies, *overrides, halfway=0.5, warnings=None, val_bonus=0, folder_name=None
):
    """Write a run for each accuracy, in points, or a stopped one for None.

    `halfway` is the share of its gain that a run has at the middle of its 20 steps. `warnings`
    maps seeds to their findings' codes.
    """
    base = _composed(*overrides)
    for seed, accuracy in enumerate(accuracies):
        folder = RunFolder(sweep / f"{folder_name or arm},seed={seed}")
        folder.export.mkdir(parents=True)
        settings = base.sweep.model_copy(update={"arm": arm})
        config = base.model_copy(update={"seed": seed, "sweep": settings})
        folder.write_record(config, RunSource(None, None, None), "planted")
        scores = {"start": START} | ({} if accuracy is None else {"grpo": accuracy})
        for entry, score in scores.items():
            folder.write_predictions(entry, "test", _predictions(score))
            folder.write_predictions(entry, "val", _predictions(score + val_bonus))
        gain = (accuracy or 0) - START
        curve = [
            {"step": step, "accuracy": (START + share * gain) / 100}
            for step, share in ((0, 0), (10, halfway), (20, 1))
        ]
        codes = ["diverged"] if accuracy is None else (warnings or {}).get(seed, [])
        write_jsonl(folder.metrics, [_step(step, seed, gain) for step in range(1, 21)])
        folder.write_summary(
            {
                "status": "stopped" if accuracy is None else "finished",
                "eval": {entry: {} for entry in scores},
                "stages": {"grpo": {"title": "GRPO", "validations": curve}},
                "findings": [{"code": code} for code in codes],
                "data_fingerprint": "planted",
            }
        )


def _predictions(accuracy):
    """Return predictions of which the first are right, as many as give this accuracy."""
    right = [float(i < round(accuracy * EXAMPLES / 100)) for i in range(EXAMPLES)]
    return [
        Prediction(id=i, task="main", actions=[int(x)], scores={"accuracy": x}, details={})
        for i, x in enumerate(right)
    ]


def _step(step, seed, gain):
    metrics = {"reward/mean": 0.4 + gain * step / 2000, "length/mean": 30 + seed + step}
    metrics |= {"entropy": 1 / (step + seed), "kl": abs(gain) * step / 1e3, "groups/live": 0.9}
    return {"stage": "grpo", "stage_step": step, "time/step": 2.0, **metrics}

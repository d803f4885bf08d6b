"""Run folders with chosen scores, as training would have left them."""

from functools import cache

from lever_grpo.core.rollouts import Prediction
from lever_grpo.data.files import write_jsonl
from lever_grpo.runs.folder import RunFolder, RunSource
from tests.support.commands import composed

START, EXAMPLES = 40, 400
_composed = cache(composed)


def write_arm(
    sweep,
    arm,
    accuracies,
    *overrides,
    halfway=0.5,
    warnings=None,
    val_bonus=0,
    folder_name=None,
    cost=1,
    scored=None,
):
    """Write a run for each accuracy, in points, or a stopped one for None.

    `halfway` is the share of its gain that a run has at the middle of its 20 steps. `warnings`
    maps seeds to their findings' codes. `cost` multiplies its tokens, and `scored(accuracy)` gives
    its predictions. An arm of None is named by its overrides.
    """
    base, scored = _composed(*overrides), scored or _predictions
    for seed, accuracy in enumerate(accuracies):
        folder = RunFolder(sweep / f"{folder_name or arm or ','.join(overrides)},seed={seed}")
        folder.export.mkdir(parents=True)
        settings = base.sweep.model_copy(update={"arm": arm})
        config = base.model_copy(update={"seed": seed, "sweep": settings})
        folder.write_record(config, RunSource(None, None, None), "planted")
        scores = {"start": START} | ({} if accuracy is None else {"grpo": accuracy})
        for entry, score in scores.items():
            folder.write_predictions(entry, "test", scored(score))
            folder.write_predictions(entry, "val", scored(score + val_bonus))
        gain = (accuracy or 0) - START
        curve = [
            {"step": step, "accuracy": (START + share * gain) / 100}
            for step, share in ((0, 0), (10, halfway), (20, 1))
        ]
        for point in curve[1:]:
            folder.write_validation(point["step"], scored(100 * point["accuracy"]))
        codes = ["diverged"] if accuracy is None else (warnings or {}).get(seed, [])
        write_jsonl(folder.metrics, [_step(step, seed, gain, cost) for step in range(1, 21)])
        folder.write_summary(
            {
                "status": "stopped" if accuracy is None else "finished",
                "eval": {
                    entry: {"accuracy": x / 100, "own": x / 10} for entry, x in scores.items()
                },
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


def _step(step, seed, gain, cost):
    metrics = {"reward/mean": 0.4 + gain * step / 2000, "length/mean": 30 + seed + step}
    metrics |= {"entropy": 1 / (step + seed), "kl": abs(gain) * step / 1e3, "groups/live": 0.9}
    metrics |= {"count/samples": 32, "count/tokens": 1000 * cost}
    return {"stage": "grpo", "stage_step": step, "time/step": 2.0, **metrics}

"""What a run measured: for summary.json, and as the table that ends it."""

import platform
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lever_grpo.groups import Prediction
from lever_grpo.runs.statistics import estimate, paired_gain, scores_of, summarise

_PACKAGES = ("lever-grpo", "torch", "transformers", "pytorch-lightning", "hydra-core")


@dataclass
class Results:
    """Predictions by entry: a baseline's name, `start`, `pretrain` or `grpo`."""

    test: dict[str, list[Prediction]] = field(default_factory=dict)
    val: dict[str, list[Prediction]] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    scored_by: str | None = None
    fingerprint: str | None = None

    def summary(self, status: str, seed: int) -> dict[str, Any]:
        return {
            "status": status,
            "eval": {entry: summarise(rows) for entry, rows in self.test.items()},
            "val": {entry: summarise(rows) for entry, rows in self.val.items()},
            "stages": self.stages,
            "scored_by": self.scored_by,
            "seed": seed,
            "data_fingerprint": self.fingerprint,
            "versions": _versions(),
        }

    def show(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(self._table())
        count = len(next(iter(self.test.values())))
        lines = [f"{count} test examples. Scores are {self.scored_by}.", *self._verdict()]
        console.print("\n".join(lines), soft_wrap=True)

    def _table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column("")
        for name in ["test accuracy", "95% interval", "test reward"] + ["val accuracy"] * bool(
            self.val
        ):
            table.add_column(name, justify="right")
        for entry, rows in self.test.items():
            accuracy = estimate(list(scores_of(rows, "accuracy").values()))
            table.add_row(
                self.titles.get(entry, entry),
                f"{100 * accuracy.mean:.1f}",
                f"{100 * max(accuracy.low, 0):.1f} to {100 * min(accuracy.high, 1):.1f}",
                f"{summarise(rows)['reward']:.4g}",
                *([f"{100 * summarise(self.val[entry])['accuracy']:.1f}"] if self.val else []),
            )
        return table

    def _verdict(self) -> list[str]:
        lines = [
            f"Validation preferred the weights from before {stage['title']}, so those were kept."
            for stage in self.stages.values()
            if stage["kept_step"] == 0
        ]
        if self.stages.get("grpo", {}).get("kept_step"):
            before = self.test.get("pretrain") or self.test["start"]
            gain = paired_gain(
                scores_of(self.test["grpo"], "accuracy"), scores_of(before, "accuracy")
            )
            reading = "within noise" if gain.low <= 0 <= gain.high else "more than noise"
            lines.append(
                f"GRPO changed test accuracy by {100 * gain.mean:+.1f} points (95% interval "
                f"{100 * gain.low:+.1f} to {100 * gain.high:+.1f}, paired): {reading}."
            )
        return lines


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {k: v.version for k, v in found.items() if v}

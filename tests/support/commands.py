"""Running the commands as a user would, and reading what they leave."""

import json
import runpy
import subprocess
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from safetensors.torch import load_file

from lever_grpo.config.files import CONF, register
from lever_grpo.config.parse import parse


def composed(*overrides):
    """Return the checked config that `train` would get from these overrides."""
    register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return parse(OmegaConf.to_container(compose("config", list(overrides)), resolve=True))


def data_settings(**changes):
    """Return the default `data` settings, with these changes."""
    return _default_data().model_copy(update=changes)


@cache
def _default_data():
    return composed().data


def command(name, *arguments):
    """Run a lever-grpo command in this process, which saves the seconds of importing torch."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(f"lever_grpo.{name}", run_name="__main__")


def refusal(name, *arguments):
    """Run a command that must be refused, and return its error message."""
    with pytest.raises(SystemExit) as stop:
        command(name, *arguments)
    assert str(stop.value.code).startswith("Error: ")
    return stop.value.code


def start(name, *arguments, **options):
    """Start a lever-grpo command in a subprocess, with its stdout and stderr in one pipe."""
    line = [sys.executable, "-m", f"lever_grpo.{name}", *map(str, arguments)]
    return subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, status=0):
    """Wait for a subprocess, assert its exit status, and return its output."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def read_lines(path):
    """Read a JSON Lines file as a list."""
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    """A run's output folder, with readers for its files."""

    path: Path

    @property
    def summary(self):
        """The contents of summary.json."""
        return json.loads((self.path / "summary.json").read_text())

    def findings(self, severity=None):
        """Map each finding's code to its messages, joined. `severity` keeps only that severity."""
        messages = {}
        for finding in self.summary["findings"]:
            if severity in (None, finding["severity"]):
                code = finding["code"]
                messages[code] = f"{messages.get(code, '')} {finding['message']}"
        return messages

    def steps(self, stage=None):
        """Return the metrics of each optimiser step, of one stage or of all."""
        steps = read_lines(self.path / "metrics.jsonl")
        return [step for step in steps if stage in (None, step["stage"])]

    def curve(self, key, stage="grpo"):
        """Return a metric's value at each step of a stage."""
        return [step[key] for step in self.steps(stage)]

    def untimed_steps(self):
        """Return each step's metrics without the timings, so that runs can be compared."""
        timings = "time/", "engine/tokens_per_second"
        return [
            {key: value for key, value in step.items() if not key.startswith(timings)}
            for step in self.steps()
        ]

    def last_weights(self, stage="grpo"):
        """Return the weights after a stage's last step as one vector.

        The export may hold earlier weights, if validation preferred them.
        """
        checkpoint = torch.load(self.path / "checkpoints" / f"{stage}.pt", weights_only=True)
        return torch.cat([value.flatten().float() for value in checkpoint["weights"].values()])

    @property
    def exported(self):
        """The tensors in export/model.safetensors, by name."""
        return load_file(self.path / "export" / "model.safetensors")

    def files(self):
        """Map each file in the folder to its bytes."""
        return {path: path.read_bytes() for path in sorted(self.path.rglob("*")) if path.is_file()}

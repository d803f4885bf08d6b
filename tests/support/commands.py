"""Running the commands as a user would, and reading what they leave."""

import json
import runpy
import subprocess
import sys
import warnings
from dataclasses import dataclass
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
    register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return parse(OmegaConf.to_container(compose("config", list(overrides)), resolve=True))


def command(name, *arguments):
    """In this process, which saves the seconds that importing torch takes."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(f"lever_grpo.{name}", run_name="__main__")


def refusal(name, *arguments):
    """The one message that the command ends with."""
    with pytest.raises(SystemExit) as stop:
        command(name, *arguments)
    assert str(stop.value.code).startswith("Error: ")
    return stop.value.code


def start(name, *arguments, **options):
    line = [sys.executable, "-m", f"lever_grpo.{name}", *map(str, arguments)]
    return subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    path: Path

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    def findings(self, severity=None):
        """Each code's messages."""
        found = {}
        for one in self.summary["findings"]:
            if severity in (None, one["severity"]):
                found[one["code"]] = f"{found.get(one['code'], '')} {one['message']}"
        return found

    def steps(self, stage=None):
        return [x for x in read_lines(self.path / "metrics.jsonl") if stage in (None, x["stage"])]

    def curve(self, key, stage="grpo"):
        return [step[key] for step in self.steps(stage)]

    def untimed_steps(self):
        return [{k: v for k, v in x.items() if not k.startswith("time/")} for x in self.steps()]

    def last_weights(self, stage="grpo"):
        """Those after the stage's last step, whichever validation preferred."""
        weights = torch.load(self.path / "checkpoints" / f"{stage}.pt", weights_only=True)[
            "weights"
        ]
        return torch.cat([value.flatten().float() for value in weights.values()])

    @property
    def exported(self):
        return load_file(self.path / "export" / "model.safetensors")

    def files(self):
        return {p: p.read_bytes() for p in sorted(self.path.rglob("*")) if p.is_file()}

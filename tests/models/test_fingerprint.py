"""A model is known by what its files hold."""

import shutil

import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lever_grpo.models.fingerprint import WEIGHTS, fingerprint


def test_the_place_and_the_shards_do_not_matter(llama, tmp_path):
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path, max_shard_size="50KB")
    assert fingerprint(str(tmp_path))[WEIGHTS] == fingerprint(str(llama))[WEIGHTS]
    next(tmp_path.glob("model-*.safetensors")).unlink()  # as after an interrupted download
    assert WEIGHTS not in fingerprint(str(tmp_path))


def test_a_change_to_any_one_tensor_shows(llama, tmp_path):
    weights, hashes = load_file(llama / "model.safetensors"), {fingerprint(str(llama))[WEIGHTS]}
    for name in weights:
        save_file(weights | {name: weights[name] * 1.001}, tmp_path / "model.safetensors")
        hashes.add(fingerprint(str(tmp_path))[WEIGHTS])
    assert len(hashes) == len(weights) + 1


def test_pickled_weights_are_told_apart(tmp_path):
    hashes = []
    for value in (1.0, 2.0):
        torch.save({"weight": torch.full((64,), value)}, tmp_path / "pytorch_model.bin")
        hashes.append(fingerprint(str(tmp_path))[WEIGHTS])
    assert hashes[0] != hashes[1]


def test_a_hub_name_is_its_cached_files(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert fingerprint("some/model") == fingerprint(str(tmp_path / "gone")) == {}
    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert fingerprint("some/model") == fingerprint(str(llama))

"""Validation keeps the weights that are really best, and no command loses them."""

import contextlib
import errno
import json
import os
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import transformers

from lever_grpo import UserError
from lever_grpo.core.estimates import summarise
from lever_grpo.core.rollouts import Prediction
from lever_grpo.runs import checkpoints
from lever_grpo.runs.checkpoint_metric import checkpoint_score
from lever_grpo.training.best_weights import BestWeights
from lever_grpo.training.module import StageModule
from tests.support.commands import Run, command, composed, read_lines, refusal

PEAKED = """
def peaked(completion_ids, trainer_state):
    return [9 * (trainer_state.global_step in (2, 3)) + ids[0] % 2 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def run(train, chat_task):
    prompting = ("chat.system='Be brief.'", "+chat.arguments.enable_thinking=true")
    keeping = ("checkpoint.metric=last", "checkpoint.every_steps=2")
    return train(*chat_task, *prompting, *keeping, "model.dtype=bfloat16", "grpo.lr=1e-5")


@pytest.mark.parametrize(
    ("metric", "more", "score"),
    [
        ("accuracy", "seed=0", -3),
        ("task/a/truncated", "seed=0", 3),
        ("bbq/age/ambiguous/bias", "seed=0", -3),
        ("terms/word_overlap", "reward.weights=[1,-1]", 3),
        ("echoed", "checkpoint.mode=min", 3),
    ],
)
def test_each_metric_is_better_in_its_own_direction(metric, more, score):
    config = composed("experiment=custom", f"checkpoint.metric={metric}", more)
    assert checkpoint_score(config, {metric: -3}) == score


def test_a_metric_of_unknown_direction_is_refused():
    with pytest.raises(UserError, match=r"checkpoint.mode=max or min"):
        checkpoint_score(composed("checkpoint.metric=echoed"), {"echoed": 1})


@pytest.mark.parametrize(("right_after", "kept"), [(range(4, 34), 5), (range(20), 0)])
def test_the_start_is_kept_only_if_it_is_better_by_more_than_noise(right_after, kept):
    def predictions(right):
        return [Prediction(i, "main", [], {"reward": float(i in right)}, {}) for i in range(64)]

    context = SimpleNamespace(
        config=composed(),
        task=SimpleNamespace(summarise=summarise, val=None),
        strategy=SimpleNamespace(state_dict=dict),
        predict=lambda _: predictions(right_after),
    )
    best = BestWeights(context, predictions(range(32)), print, confidence=0.95)
    best.change_from_start = lambda _: {}
    best.catch_up(5)
    assert best.kept.step == kept


@pytest.mark.slow
def test_an_extension_keeps_the_best_weights_of_the_earlier_end(train, chat_task, tmp_path):
    (tmp_path / "own.py").write_text(PEAKED)
    run = train(*chat_task, f"reward.functions=[{tmp_path}/own.py:peaked]")
    best = (run.path / "export" / "adapter_model.safetensors").read_bytes()
    command("train", f"resume={run.path}", "grpo.max_steps=5")
    assert run.summary["stages"]["grpo"]["kept_step"] == 3
    assert (run.path / "export" / "adapter_model.safetensors").read_bytes() == best


@pytest.mark.slow
def test_an_extension_under_way_is_not_called_finished(train, chat_task, monkeypatch):
    run, update, summaries = train(*chat_task), StageModule.optimize, []

    def look_and_update(*arguments):
        summaries.append((run.path / "summary.json").exists())
        return update(*arguments)

    monkeypatch.setattr(StageModule, "optimize", look_and_update)
    command("train", f"resume={run.path}", "grpo.max_steps=4")
    assert (summaries, run.summary["status"]) == ([False], "finished")


@pytest.mark.slow
def test_a_branch_that_ends_before_its_copy_of_the_parent_can_be_resumed(run, tmp_path):
    line = (f"branch_from={run.path}", "step=2", f"hydra.run.dir={tmp_path}")
    interrupted = mock.patch.object(checkpoints, "copy", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(SystemExit):
        command("train", *line)
    command("train", f"resume={tmp_path}")
    assert Run(tmp_path).last_weights().equal(run.last_weights())


@pytest.mark.slow
def test_evaluate_does_not_replace_a_training_run(run, finished):
    before = finished.files()
    assert "overwrite" in refusal("evaluate", f"run={run.path}", f"hydra.run.dir={finished.path}")
    assert all(finished.files()[path] == content for path, content in before.items())


@pytest.mark.slow
def test_a_merged_export_behaves_in_plain_transformers_as_it_did_in_the_run(run, tmp_path):
    command("export", f"run={run.path}", "merge=true", f"output={tmp_path}")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "hello"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = "<|header|>system\nBe brief.<|eot|><|header|>user\nhello<|eot|>"
    assert (
        tokenizer.decode(inputs.input_ids[0]) == f"<|begin|>{expected}<|header|>assistant\n<think>"
    )
    written = model.generate(**inputs)[0, inputs.input_ids.shape[1] :]
    (tmp_path / "in.json").write_text(json.dumps([{"prompt": chat}]))
    files = (f"input={tmp_path}/in.json", f"output={tmp_path}/out.jsonl")
    command("predict", f"run={tmp_path}", *files, "model.dtype=float32")  # as transformers has it
    assert read_lines(tmp_path / "out.jsonl")[0]["completion"] == tokenizer.decode(written)

    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "export")
    with adapter.disable_adapter():
        untrained = adapter(**inputs).logits
    update = adapter(**inputs).logits - untrained
    assert (model(**inputs).logits - untrained - update).norm() < 0.02 * update.norm()


@pytest.mark.slow
def test_the_model_card_has_the_scores_and_the_settings(run):
    card = (run.path / "export" / "README.md").read_text()
    assert f"| {run.summary['eval']['grpo']['reward']:.3f} |" in card
    assert "system: Be brief." in card


@pytest.mark.slow
def test_a_full_disk_during_an_export_gets_one_message(run, tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("shutil.copyfile", side_effect=full):
        message = refusal("export", f"run={run.path}", f"output={tmp_path}/out")
    assert "No space left on device. Nothing was replaced." in message
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_relative_paths_work_where_hydra_changes_the_folder(chat_task, chat_files, tmp_path):
    paths = ("data.train=rows.jsonl", "reward.functions=[own.py:letters]", "logger=none")
    with contextlib.chdir(chat_files):
        command("train", *chat_task, *paths, "hydra.job.chdir=true", f"hydra.run.dir={tmp_path}")
    assert Run(tmp_path).summary["status"] == "finished"

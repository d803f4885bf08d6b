import pytest
import torch

from tests.support.commands import Run, finish, start

TWO = ("trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "logger=none")


def numbers(step):
    return {key: value for key, value in step.items() if isinstance(value, int | float)}


def test_two_ranks_give_one_ranks_run(train, text_task, tmp_path):
    """The first epoch ends with a batch of one, and the ranks need unequal numbers of passes."""
    settings = (*text_task, "data.max_train=31", "rce.epochs=1", "grpo.epochs=1", "kl=adaptive")
    settings += ("grpo.prompts_per_step=5", "grpo.online_steps=3", "optimizer.micro_batch_size=3")
    settings += ("grpo.resample_rounds=1", "rce.lr=1e-3", "grpo.lr=1e-3")
    one, two = train(*settings), Run(tmp_path)
    output = finish(start("train", *settings, *TWO, f"hydra.run.dir={tmp_path}"))
    assert output.count("test accuracy  ") == 1
    assert two.summary["eval"] == one.summary["eval"]
    assert 1 in two.curve("groups/count")
    for ours, theirs in zip(two.untimed_steps(), one.untimed_steps(), strict=True):
        assert numbers(ours) == pytest.approx(numbers(theirs), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(two.last_weights(), one.last_weights(), atol=2e-4, rtol=0)


def test_an_error_on_the_second_rank_alone_ends_both_with_one_message(text_task, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef f(evidence, **_):\n"
        "    return 'text' if os.environ['LOCAL_RANK'] == '1' else 1\n"
    )
    own = f"reward.name={tmp_path}/own.py:f"
    output = finish(start("train", *text_task, *TWO, own, f"hydra.run.dir={tmp_path}/run"), 1)
    assert output.count("Error: The reward function gave 'text'") == 1
    assert "Traceback" not in output
    assert Run(tmp_path / "run").summary["status"] == "failed"

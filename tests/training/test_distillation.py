"""On-policy distillation from a local teacher and from a served one."""

from statistics import fmean

import pytest
import torch
import transformers

from tests.support import models
from tests.support.commands import Run, command, refusal
from tests.support.server import CopyingServer

pytestmark = pytest.mark.slow

SETTINGS = ("kl=none", "lora.targets=all-linear", "checkpoint.metric=last")
SETTINGS += ("grpo.group_size=24", "sampling.max_new_tokens=4")  # enough to tell two curves apart


@pytest.fixture(scope="module")
def taught(train, chat_task):
    """A run that has learnt the task, to be the teacher."""
    return train(*chat_task, *SETTINGS, "grpo.max_steps=30")


class TeacherServer(CopyingServer):
    """Echoes a prompt of token ids with a model's log-probs, as vLLM does."""

    def __init__(self, folder):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.decode = transformers.AutoTokenizer.from_pretrained(folder).decode

    @torch.no_grad()
    def reply(self, request):
        ids = torch.tensor(request["prompt"])
        log_probs = self.model(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        values = [None, *log_probs.tolist(), -1.0]
        return {"text": self.decode(ids) + "!", "logprobs": {"token_logprobs": values}}


def test_a_student_learns_the_teachers_skill_from_no_reward(train, chat_task, taught):
    teacher = (f"teacher.name={taught.path}", "teacher.reward_weight=0")
    functions = chat_task[3].replace("]", ",teacher]")
    run = train(
        *chat_task, *SETTINGS, *teacher, functions, "reward.weights=[1,0]", "grpo.max_steps=15"
    )
    rewards, best = run.curve("reward/mean"), fmean(taught.curve("reward/mean")[-3:])
    assert fmean(rewards[-3:]) > (rewards[0] + best) / 2
    assert fmean(rewards) > fmean(taught.curve("reward/mean")[:15])  # sooner than by its reward
    kl = run.curve("teacher/kl")
    assert 0 < fmean(kl[-3:]) < kl[0] / 2
    assert run.summary["eval"]["grpo"]["terms/teacher"] != 0


def test_a_policy_that_is_its_own_teacher_learns_as_it_would_alone(train, chat_task, chat_model):
    alone = train(*chat_task, "grpo.max_steps=1")
    beside = train(*chat_task, "grpo.max_steps=1", f"teacher.name={chat_model}")
    assert beside.curve("teacher/kl") == [pytest.approx(0, abs=1e-5)]
    assert beside.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=1e-3)


def test_served_resumed_and_on_two_ranks_it_teaches_the_same(train, chat_task, tmp_path, pair):
    folder = models.save_chat(tmp_path / "teacher", hidden_size=48, initializer_range=0.3)
    line = (*chat_task, f"teacher.name={folder}", "teacher.weight=0.5")
    local, part = train(*line), train(*line, "grpo.max_steps=1")
    assert min(local.curve("teacher/kl")) > 0.1
    command("train", f"resume={part.path}", "grpo.max_steps=3")
    assert part.last_weights().equal(local.last_weights())
    with TeacherServer(folder) as server:
        served = train(*line, f"teacher.base_url={server.url}")
    on_two = ("trainer=ddp", "trainer.accelerator=cpu", "logger=none")
    status, output = pair.run("train", *line, *on_two, f"hydra.run.dir={tmp_path}/two")
    assert status == 0, output
    for run in (served, Run(tmp_path / "two")):
        for metric in ("teacher/kl", "grad_norm"):
            assert run.curve(metric) == pytest.approx(local.curve(metric), rel=1e-3)


def test_a_teacher_with_another_vocabulary_is_refused_before_training(chat_task, llama, tmp_path):
    line = (*chat_task, f"teacher.name={llama}", "logger=none", f"hydra.run.dir={tmp_path}")
    assert "has another vocabulary" in refusal("train", *line)
    with TeacherServer(llama) as server:
        server.decode = lambda ids: "Other words."
        assert "has another vocabulary" in refusal("train", *line, f"teacher.base_url={server.url}")
    assert not (tmp_path / "metrics.jsonl").exists()

"""Language models through the same two modules as the selector."""

import json
import subprocess
import sys

import pytest
import torch

import lever_grpo
from lever_grpo.policies.language.hf_backend import HFBackend
from lever_grpo.policies.language.packed_backend import PackedBackend
from tests.support import models, planted
from tests.support.commands import Run, command, read_lines, refusal
from tests.support.language import Actor, prompts_of

pytestmark = pytest.mark.slow

REWARDS = """
def letters(completions, **kwargs):
    return [sum(c in "abcdefgh" for c in reply[0]["content"][:4]) / 4 for reply in completions]

def as_in_trl(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, meta):
    assert not any(p[0]["content"] in c[0]["content"] for p, c in zip(prompts, completions))
    assert all(m == {"word": p[0]["content"]} for m, p in zip(meta, prompts))
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("tokens", [len(ids) for ids in completion_ids])
    return [0.0] * len(completions)

def constant(completions, **kwargs):
    return [1.0] * len(completions)
"""
EVALUATIONS = ("data.max_val=8", "data.max_test=8")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat_task")
    (folder / "rewards.py").write_text(REWARDS)
    rows = [
        {
            "prompt": [{"role": "user", "content": text}],
            "completion": [{"role": "assistant", "content": label}],
            "answer": label,
            "meta": {"word": text},
        }
        for text, label in planted.labelled_rows()
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def task(files, chat_model):
    settings = [f"model.name={chat_model}", f"data.train={files}/rows.jsonl", *EVALUATIONS]
    settings += [f"reward.functions=[{files}/rewards.py:letters]", "sampling.max_new_tokens=6"]
    return ["experiment=custom", *settings, "grpo.lr=0.01", "sft.lr=0.01"]


@pytest.fixture(scope="module", params=[4, 0], ids=["lora", "full"])
def trained(request, train, task):
    steps = ("sft.max_steps=5", "grpo.max_steps=2", "checkpoint.metric=last")
    return train(*task, *steps, f"lora.r={request.param}")


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Granite", "Qwen3"])
def test_grpo_raises_the_reward(train, task, tmp_path, family):
    run = train(
        *task,
        f"model.name={models.save_chat(tmp_path, family)}",
        "grpo.max_steps=16",
        "lora.targets=[v_proj,lm_head]",
        "grpo.lr=0.03",
        "kl=none",
    )
    rewards = run.curve("reward/mean")
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15
    assert max(step.get("logprob_gap", 0) for step in run.steps()) < 1e-4


def test_sft_teaches_the_answers_and_where_they_end(train, task):
    run = train(
        *task, "reward.functions=[exact_match]", "lora.r=0", "sft.max_steps=80", "grpo.max_steps=0"
    )
    before, after = run.summary["eval"].values()
    assert (before["accuracy"], after["accuracy"], after["truncated"]) == (0, 1, 0)


def test_sft_does_not_depend_on_the_sampling_temperature(train, task):
    settings = (*task, "sft.max_steps=1", "grpo.max_steps=0")
    cold, hot = (train(*settings, f"sampling.temperature={t}").untimed_steps() for t in (0.5, 2))
    assert cold == hot


def test_the_reference_includes_what_sft_taught(trained):
    first, second = trained.steps("grpo")
    assert trained.summary["stages"]["pretrain"]["kept_step"] == 5
    assert (first["ratio"], first["kl"]) == (1, 0)
    assert second["kl"] > 0
    assert not trained.last_weights().equal(trained.last_weights("pretrain"))


def test_a_reward_function_written_for_trl(train, task, files):
    functions = f"reward.functions=[{files}/rewards.py:letters,{files}/rewards.py:as_in_trl]"
    run = train(
        *task,
        functions,
        "reward.weights=[1,0]",
        "grpo.max_steps=2",
        "checkpoint.metric=terms/as_in_trl",
    )
    assert run.curve("logged/progress") == [0, 0.5]
    for row in read_lines(run.path / "predictions" / "grpo.test.jsonl"):
        assert row["details"]["tokens"] == len(row["actions"])


def test_an_entropy_bonus_raises_entropy(train, task, files):
    constant = f"reward.functions=[{files}/rewards.py:constant]"
    bonus = ("kl=none", "grpo.entropy_coef=1", "grpo.max_steps=12", "doctor.on_fault=warn")
    entropy = train(*task, constant, *bonus).curve("entropy")
    assert sum(entropy[-3:]) / 3 > sum(entropy[:3]) / 3 + 0.05


def test_a_checkpoint_that_also_lists_an_unused_towers_weights_resumes_exactly(train, chat_task):
    whole, half = (train(*chat_task, f"grpo.max_steps={steps}") for steps in (4, 2))
    saved = torch.load(path := half.path / "checkpoints" / "grpo.pt")
    saved["weights"] = {"vision_tower.lora_A.weight": torch.zeros(3)} | saved["weights"]
    saved["optimizer"]["state"] = {i + 1: x for i, x in saved["optimizer"]["state"].items()}
    torch.save(saved, path)
    command("train", f"resume={half.path}", "grpo.max_steps=4")
    assert half.last_weights().equal(whole.last_weights())


def test_tied_groups_cost_no_pass_and_stay_in_the_denominator(train, task, monkeypatch):
    settings, rows, score = (
        (*task, "grpo.max_steps=1", "grpo.group_size=2", "grpo.prompts_per_step=16"),
        [],
        PackedBackend.compute_logprobs,
    )
    monkeypatch.setattr(
        PackedBackend, "compute_logprobs", lambda s, p, *a: rows.append(len(p)) or score(s, p, *a)
    )
    [whole] = train(*settings, "kl.beta=1e-9").steps()
    rows.clear()
    [short] = train(*settings, "kl=none", "doctor.enabled=false").steps()
    in_step = rows[4:]  # two passes check the fast path and the engine, and two measure a token
    assert 0 < sum(in_step) == 16 * short["groups/live"] < 16
    assert short["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)


def test_a_step_with_every_sample_truncated_and_masked_stays_finite(train, task):
    run = train(*task, "grpo.max_steps=1", "sampling.min_new_tokens=6", "grpo.mask_truncated=true")
    [step] = run.steps()
    assert (step["length/truncated"], step["loss"], step["grad_norm"]) == (1, 0, 0)
    assert step["groups/live"] > 0


def test_splitting_a_step_or_taking_the_plain_path_keeps_the_gradient(train, task):
    changes = [
        "optimizer.micro_batch_size=99",
        "optimizer.micro_batch_size=3",
        "execution.attention=sdpa",
    ]
    settings = (
        *task,
        "sft.max_steps=1",
        "grpo.max_steps=2",
        "sampling.stop=[a]",
        "grpo.updates_per_rollout=2",
    )
    whole, *others = (
        [step["grad_norm"] for step in train(*settings, change).steps()] for change in changes
    )
    assert others == [pytest.approx(whole, rel=2e-3)] * 2


def test_three_steps_a_resume_and_three_more_equal_six(train, task):
    line = (*task, "sft.max_steps=2", "grpo.eval_every=3")
    whole, half = (train(*line, f"grpo.max_steps={steps}") for steps in (6, 3))
    command("train", f"resume={half.path}", "grpo.max_steps=6")
    assert half.untimed_steps() == whole.untimed_steps()
    assert half.last_weights().equal(whole.last_weights())
    assert half.summary == whole.summary


def test_the_export_loads_without_us_in_a_new_process(trained, chat_model):
    is_adapter = (trained.path / "export" / "adapter_config.json").exists()
    actor = Actor(chat_model, f"lora.r={4 * is_adapter}")
    actor.strategy.load_state_dict(torch.load(trained.path / "checkpoints" / "grpo.pt")["weights"])
    [prompt] = prompts_of(actor, ["fix it"])
    [sample] = actor.greedy([prompt])
    script = f"""
import peft, torch, transformers
loader = peft.AutoPeftModelForCausalLM if {is_adapter} else transformers.AutoModelForCausalLM
ids = torch.tensor({prompt.tokens + sample.actions})
logits = loader.from_pretrained("export")(ids[None]).logits[0, :-1]
print(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=trained.path, text=True)
    reloaded = json.loads(output.splitlines()[-1])[-len(sample.actions) :]
    assert reloaded == pytest.approx(sample.log_probs, abs=1e-4)


def test_evaluate_predict_load_and_init_from_give_the_trained_policy(
    train, task, trained, tmp_path
):
    rows = [row["details"] for row in read_lines(trained.path / "predictions" / "grpo.test.jsonl")]
    prompts, outputs = (
        [[{"role": "user", "content": row["input"]}] for row in rows],
        [row["output"] for row in rows],
    )
    assert lever_grpo.load(trained.path).generate(prompts) == outputs

    (tmp_path / "new.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    files = (f"run={trained.path}", f"input={tmp_path}/new.json", f"output={tmp_path}/out.jsonl")
    command("predict", *files, "sampling.batch_size=3")
    assert [row["completion"] for row in read_lines(tmp_path / "out.jsonl")] == outputs

    command("evaluate", f"run={trained.path}", f"hydra.run.dir={tmp_path}")
    again = train(*task, f"init_from={trained.path}", "grpo.max_steps=1")
    assert (
        Run(tmp_path).summary["eval"]["grpo"]
        == trained.summary["eval"]["grpo"]
        == again.summary["eval"]["start"]
    )
    assert again.curve("kl") == [0]
    assert lever_grpo.load(again.path).generate(prompts[:1])


def test_evaluate_never_takes_training_rows_for_test_rows(trained):
    assert "can't be split off" in refusal("evaluate", f"run={trained.path}", "data.max_test=20")


def test_init_from_a_plain_peft_adapter(train, task, chat_model, tmp_path):
    import peft
    import transformers

    settings = peft.LoraConfig(
        r=2, target_modules=["up_proj"], init_lora_weights=False, lora_dropout=0.5
    )
    adapted = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(chat_model), settings
    )
    adapted.save_pretrained(tmp_path)
    for lora in (4, 0):
        actor = Actor(chat_model, f"lora.r={lora}", start=tmp_path)
        ids = torch.tensor([prompts_of(actor)[0].tokens])
        assert not isinstance(actor.backend, HFBackend)
        torch.testing.assert_close(
            actor.model(ids).logits, adapted.eval()(ids).logits, atol=1e-4, rtol=0
        )
    assert train(*task, f"init_from={tmp_path}", "grpo.max_steps=1").curve("kl") == [0]


@pytest.mark.parametrize(
    ("row", "change", "expected"),
    [
        (
            {"prompt": "z" * 99},
            "chat.max_prompt_tokens=60",
            "row 1: the prompt has 100 tokens, and the limit is 60",
        ),
        (
            {"prompt": "a", "image": __file__},
            "seed=0",
            "row 1: it has image, and the model reads text alone",
        ),
        (
            {"prompt": [{"role": "user", "content": [{"type": "video"}]}]},
            "seed=0",
            "row 1: the prompt has 1 <video>, and the row has no video",
        ),
        (
            {"prompt": [{"content": "a"}]},
            "seed=0",
            "row 1: each message of the prompt needs a role",
        ),
        ({"body": "a"}, "seed=0", "row 1: there is no input column named prompt"),
        ({"prompt": "a"}, "sft.max_steps=1", "SFT needs rows with a completion"),
        ({"prompt": "a"}, "tune_mm_vision=true", "is for vision-language models"),
        ({"prompt": "a"}, "lora.targets=[query]", "the model has no query"),
    ],
)
def test_bad_input(task, tmp_path, row, change, expected):
    (tmp_path / "rows.json").write_text(json.dumps([row, *({"prompt": str(i)} for i in range(9))]))
    assert expected in refusal("train", *task, f"data.train={tmp_path}/rows.json", change)

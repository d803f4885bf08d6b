import json

import pytest
import torch

from lever_grpo.core.rollouts import Rollout
from lever_grpo.recipes.language import build
from lever_grpo.tasks.custom import exact_match, word_overlap
from tests.support.commands import composed
from tests.support.vision import noise, write_image, write_video


def test_a_wordy_right_answer_earns_something_before_it_is_exact():
    replies, answers = ["Red.", "The car is red.", "Blue", "Red"], ["red", "red", "red", None]
    assert exact_match(replies, answers) == [1, 0, 0, None]
    assert word_overlap(replies, answers) == [1, pytest.approx(0.4), 0, None]


REWARDS = """
def width(completions, image, images, video, prompts, **kwargs):
    for prompt, pictures, clip in zip(prompts, images, video):
        content = prompt[0]["content"]
        kinds = [part["type"] for part in content] if pictures or clip else ["text"]
        assert kinds == ["image"] * len(pictures) + ["video"] * bool(clip) + ["text"]
    widths = [first.width if first else 0 for first in image]
    return [width + len(reply[0]["content"]) / 100 for width, reply in zip(widths, completions)]
"""


@pytest.mark.slow
def test_rows_with_no_image_one_several_or_a_clip(train, qwen_vl, tmp_path):
    for n in range(2):
        write_image(tmp_path / f"{n}.png", n, (56 + 28 * n, 56))
    write_video(tmp_path / "a.mp4", [noise(n) for n in range(4)])
    media = [{}, {"image": "0.png"}, {"images": ["1.png", "0.png"]}, {"video": "a.mp4"}]
    for name in ("train", "val", "test"):
        rows = [{"prompt": [{"role": "user", "content": name}], **columns} for columns in media]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    (tmp_path / "rewards.py").write_text(REWARDS)
    settings = [f"data.{name}={tmp_path}/{name}.json" for name in ("train", "val", "test")]
    settings += [
        "experiment=custom",
        f"model.name={qwen_vl}",
        f"reward.functions=[{tmp_path}/rewards.py:width]",
    ]
    settings += ["sampling.max_new_tokens=4", "grpo.max_steps=2", "grpo.prompts_per_step=2"]
    run = train(*settings)
    assert int(run.summary["eval"]["grpo"]["reward"]) == (56 + 84) / 4
    assert max(run.curve("logprob_gap")) < 1e-4 < min(run.curve("grad_norm"))


def test_a_column_reaches_its_reward_whatever_its_case(chat_model, tmp_path):
    (tmp_path / "a.csv").write_text("Prompt, Answer \n" + "".join(f"a{n},yes\n" for n in range(4)))
    (tmp_path / "b.csv").write_text("prompt,ANSWER\n" + "".join(f"b{n},yes\n" for n in range(4)))
    settings = (
        f"model.name={chat_model}",
        f"data.train={tmp_path}",
        "reward.functions=[exact_match]",
    )
    _, task = build(composed("experiment=custom", *settings), torch.device("cpu"))
    rollouts = [
        [Rollout(task.renderer.encode_completion(example.row.prompt, "yes"))]
        for example in task.train
    ]
    assert {result.reward for [result] in task.compute_rewards(task.train, rollouts)} == {1}

import json
from collections import Counter

import pytest
from PIL import Image

import lever_grpo
from lever_grpo.core.seeds import random_for
from lever_grpo.data.clips import VideoClip
from lever_grpo.data.records import Record
from lever_grpo.tasks.video_qa import sample_data
from lever_grpo.tasks.video_qa.rewards import answer_format, menu_accuracy, menu_ids, think_format
from lever_grpo.tasks.video_qa.rows import parse_row
from tests.support.commands import Run, command, composed, read_lines, refusal
from tests.support.vision import write_image, write_video

THINK, ANSWER = "<think>a</think>", "<answer>(1)</answer>"


@pytest.mark.parametrize(
    ("text", "both", "alone"),
    [
        (THINK + ANSWER, 1, 1),
        (ANSWER + THINK, 0.6, 1),
        (THINK, 0.3, 0),
        (ANSWER, 0.3, 1),
        ("<answer>(1)", 0, 0),
    ],
)
def test_format(text, both, alone):
    assert (think_format([text]), answer_format([text])) == ([both], [alone])


def test_format_allows_for_a_think_that_the_template_wrote():
    assert think_format([f"a</think>{ANSWER}"] * 2, in_thought=[True, False]) == [1, 0.3]


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ("(2) (1)", "(1) open (2) insert", 1),
        ("(1) close", "(1) open (2) insert", 0.5),
        ("(1) (3)", "(1) open (2) insert", 1 / 3),
        ("open 1 insert 2", "(1) open (2) insert", 0),
        ("(3)</answer><answer>(1) (2)", "(1) (2)", 0),
        (f"({'9' * 5000})", "(1)", 0),
        (" A  Book.", "a book", 1),
        ("books", "book", 0),
    ],
)
def test_accuracy(reply, truth, expected):
    assert menu_accuracy([f"(1) <answer>{reply}</answer>"], [truth]) == [pytest.approx(expected)]


def conversation(question, answer, **fields):
    turns = [
        {"from": "human", "value": question},
        {"from": "gpt", "value": f"<answer>{answer}</answer>"},
    ]
    return {"conversations": turns, **fields}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Write clips that are dark or light, which alone tells the answer, and some stills."""
    folder, rows = tmp_path_factory.mktemp("clips"), []
    meta = {"frame_cnts": [4, 4], "min_frames": 1, "max_frames": 3, "dynamic_sample": True}
    for n in range(24):
        frames = [
            Image.new("RGB", (28, 28), (200 * (n % 2) + 2 * n + i, 200 * (n % 2), 9 * n))
            for i in range(8)
        ]
        write_video(folder / f"{n}.mp4", frames)
        rows.append(
            conversation("<video>\nget", f"({1 + n % 2})", id=n, video=f"{n}.mp4", meta=meta)
        )
    (folder / "clips.json").write_text(json.dumps(rows))
    stills = [
        conversation("<image>\nget", "(3)", image=write_image(folder / f"{n}.png", n))
        for n in range(8)
    ]
    (folder / "stills.jsonl").write_text("\n".join(map(json.dumps, stills)))
    return folder


@pytest.fixture(scope="module")
def task(folder, qwen_vl):
    return [
        "experiment=video_qa",
        f"model.name={qwen_vl}",
        "media.size=null",
        f"data.train={folder}/clips.json",
    ]


@pytest.mark.slow
def test_it_learns_what_only_the_clip_tells_and_the_run_can_be_used(train, task, folder, tmp_path):
    run = train(
        *task, "lora.r=0", "sft.lr=5e-3", "sft.max_steps=50", "grpo.max_steps=1", "grpo.lr=1e-5"
    )
    scores = run.summary["eval"]
    assert (
        scores["start"]["reward"] < scores["most_common"]["reward"] < scores["grpo"]["reward"] == 1
    )
    assert scores["most_common"]["reward"] == pytest.approx(
        0.3 + 0.7 * scores["most_common"]["terms/menu_accuracy"]
    )
    command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}")
    assert Run(tmp_path).summary["eval"] == {name: scores[name] for name in ("most_common", "grpo")}
    command(
        "predict", f"run={run.path}", f"input={folder}/clips.json", f"output={tmp_path}/o.jsonl"
    )
    first, second = read_lines(tmp_path / "o.jsonl")[:2]
    assert (first["video"], second["completion"]) == (str(folder / "0.mp4"), "<answer>(2)</answer>")
    row = conversation("<video>\nget", "?", video=str(folder / "0.mp4"))
    assert lever_grpo.load(run.path).generate([row]) == ["<answer>(1)</answer>"]


@pytest.mark.slow
def test_files_mix_by_share_and_only_training_uses_segments(train, task, folder, monkeypatch):
    loaded, load = [], VideoClip.load
    monkeypatch.setattr(
        VideoClip, "load", lambda self, settings: loaded.append(self) or load(self, settings)
    )
    files = f"data.train=[{folder}/clips.json,{folder}/stills.jsonl]"
    settings = ("data.task_column=file", "+tasks.clips.share=3", "sampling.max_new_tokens=2")
    run = train(*task, files, *settings, "sft.max_steps=2", "grpo.max_steps=3")
    assert {
        (step["task/clips/groups/count"], step["task/stills/groups/count"]) for step in run.steps()
    } == {(3, 1)}
    held_out = {
        row["details"].get("video")
        for row in read_lines(run.path / "predictions" / "grpo.test.jsonl")
    }

    assert {clip.per_segment for clip in loaded if str(clip.source) in held_out} == {None}
    assert {clip.per_segment for clip in loaded} == {None, 1, 2, 3}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (conversation("<video>a", "b"), "the prompt has 1 <video>, and the row has no video"),
        (
            conversation("<image><image>", "b", image="0.png"),
            "the prompt has 2 <image>, and the row has 1 image",
        ),
        (conversation("a", "b", video="gone.mp4"), "there is no file"),
        (
            conversation("a", "b", video="clips.json"),
            "clips.json is damaged, cut off or not a video",
        ),
        (
            conversation("a", "b", image="clips.json"),
            "clips.json is damaged, cut off or not an image",
        ),
        (conversation("a", "b", image="0.png", video="0.mp4"), "images or videos"),
        (
            conversation("a", "b", video="0.mp4", meta={"dynamic_sample": True}),
            "dynamic_sample needs frame_cnts",
        ),
        (
            conversation(
                "a",
                "b",
                video="0.mp4",
                meta={"dynamic_sample": 1, "frame_cnts": [9], "min_frames": 1, "max_frames": 1},
            ),
            "frame_cnts add up to 9, and the clip has 8",
        ),
        ({"conversations": [{"from": "human"}]}, "conversations must be a list"),
    ],
)
def test_a_bad_row_is_named_before_training(task, folder, tmp_path, row, expected):
    rows = [row, *json.loads((folder / "clips.json").read_text())[:8]]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    # Rows are held out by their clips' bytes, which vary with the encoder, and lose their segments.
    held_out = (f"data.{split}={folder}/stills.jsonl" for split in ("val", "test"))
    message = refusal(
        "train", *task, f"data.train={tmp_path}/rows.json", f"data.media_root={folder}", *held_out
    )
    assert "rows.json, row 1: " in message
    assert expected in message


def test_bad_rows_are_skipped_and_counted_if_asked(train, task, folder, tmp_path, capsys):
    bad = [conversation("a", "b", video=name) for name in ("gone.mp4", "clips.json")]
    (tmp_path / "bad.json").write_text(json.dumps([*bad, conversation("a", "b", image="0.png")]))
    files = (
        f"data.test={tmp_path}/bad.json",
        f"data.media_root={folder}",
        "data.skip_bad_rows=true",
    )
    run = train(*task, *files, "sft.max_steps=0", "grpo.max_steps=0")
    assert run.summary["eval"]["start"]["examples"] == 1
    assert capsys.readouterr().err.count("Skipped 1 bad rows") == 2


def test_a_prompt_is_never_cut_through_its_media(task):
    assert "and the limit is 20" in refusal("train", *task, "chat.max_prompt_tokens=20")


@pytest.mark.slow
def test_the_sample_data_trains(train, smol_vlm):
    sizes = ("data.max_train=4", "data.max_val=2", "data.max_test=2", "sampling.max_new_tokens=2")
    run = train(
        "experiment=video_qa",
        f"model.name={smol_vlm}",
        "media.size=16",
        *sizes,
        "sft.max_steps=3",
        "grpo.max_steps=0",
    )
    assert run.curve("loss", "pretrain") == sorted(run.curve("loss", "pretrain"), reverse=True)


def test_speakers_are_known_in_any_case_and_others_are_refused():
    def row(*speakers):
        fields = {"conversations": [{"from": speaker, "value": "(1)"} for speaker in speakers]}
        return parse_row(Record("", fields), composed("experiment=video_qa").data, True)

    assert row(" Human", "GPT").prompt == row("human", "gpt").prompt
    with pytest.raises(ValueError, match="from 'bot'"):
        row("human", "bot")


def test_no_frame_of_a_long_sample_clip_tells_its_answer(tmp_path):
    kind = sample_data.KINDS[composed("experiment=video_qa").data.sample]
    rows = sample_data.draw(kind._replace(sizes={"test": 40}), tmp_path, random_for(0))["test"]
    answers = [menu_ids(row["conversations"][1]["value"]) for row in rows]
    for action in range(1, 5):  # a frame shows one
        possible = Counter(answer for answer in answers if action in answer)
        assert max(possible.values()) < possible.total() / 2

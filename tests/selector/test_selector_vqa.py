"""The selector for questions about images: its files, pools, reader and export."""

import json
import math
import shutil

import pytest
import torch

import lever_grpo
from lever_grpo.data.pictures import picture_of
from lever_grpo.data.rows import Row
from lever_grpo.selector.bank import Bank
from lever_grpo.selector.data.sample_scenes import sample_scenes
from lever_grpo.selector.pools import Pools
from lever_grpo.selector.rewards import hard_only
from lever_grpo.selector.sources import RowSources
from tests.support import vision
from tests.support.commands import Run, command, composed, read_lines, refusal
from tests.support.loaders import labelled_rows


@pytest.fixture(scope="module")
def task(tmp_path_factory, qwen_vl):
    """Overrides for a small `selector_vqa` run with a tiny reader and tiny encoders."""
    clip = vision.save_clip(tmp_path_factory.mktemp("clip"))
    models = [f"model.name={qwen_vl}", f"selector.encoder={clip}", f"image_encoder.name={clip}"]
    return [
        "experiment=selector_vqa",
        *models,
        "media.size=56",
        "data.max_train=24",
        "data.max_val=4",
        "data.max_test=6",
    ]


@pytest.mark.parametrize("prefix", ["v2_", ""])
def test_vqa_files_are_read_as_published(tmp_path, prefix):
    (tmp_path / "val2014").mkdir()
    vision.write_image(tmp_path / "val2014" / "COCO_val2014_000000000042.jpg")
    questions = [{"image_id": 42, "question": f"Why {n}?", "question_id": n} for n in (1, 2)]
    annotations = [
        {"question_id": n, "answers": [{"answer": f"a{n}", "answer_id": 1}] * 10} for n in (2, 1)
    ]
    file = tmp_path / f"{prefix}OpenEnded_mscoco_val2014_questions.json"
    file.write_text(json.dumps({"data_subtype": "val2014", "questions": questions}))
    (tmp_path / f"{prefix}mscoco_val2014_annotations.json").write_text(
        json.dumps({"annotations": annotations})
    )
    first, second = labelled_rows(file, with_image=True)
    assert (first.input, first.answers, second.answer) == ("Why 1?", ("a1",) * 10, "a2")
    assert first.media == second.media != ()


def test_pools_go_by_text_by_image_or_by_turns():
    features = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0], [0.8, 0.6, 0.8, 0.6], [0, 1, 0, 1.0]])
    bank = Bank(features[:, None], torch.zeros(1, 4), torch.zeros(4), None, text_dim=2)
    query, sizes = (
        torch.tensor([[1, 0, 1, 0.0]]),
        {"nearest_text": 1, "nearest_image": 1, "nearest": 1, "mixed": 4},
    )
    pools = [
        Pools(bank, kind, size, 0).build(query, ["q"])[0].tolist() for kind, size in sizes.items()
    ]
    assert pools == [[0], [1], [2], [2, 0, 1, 3]]


def test_the_reader_gives_the_models_own_answers_and_encodes_each_image_once(task, tmp_path):
    sources = RowSources(composed(*task, f"cache_dir={tmp_path}"), hard_only, torch.device("cpu"))
    rows = [Row("get", ("order", "post"), media=(picture_of(vision.noise(n)),)) for n in range(3)]
    requests = [
        sources.formatter.request([rows[i], rows[j]], rows[2]) for i, j in [(0, 1), (1, 0), (1, 1)]
    ]
    assert (
        requests[0].prompt
        == "<image>Question: get\nShort answer: order\n" * 2 + "<image>Question: get\nShort answer:"
    )
    cached, tower_calls = sources.reader(rows), []
    model, processor = (
        cached.reader._sampler.backend.model,
        cached.reader.renderer.processor.hf_processor,
    )
    model.model.visual.register_forward_hook(lambda *_: tower_calls.append(1))
    readings = cached.read(requests)
    assert (len(tower_calls), len({reading.probability for reading in readings})) == (3, 3)

    def inputs(ending):
        text = requests[0].prompt.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        return processor(
            text=text + ending, images=[vision.noise(n) for n in (1, 0, 2)], return_tensors="pt"
        )

    start, probability = inputs("").input_ids.shape[1], 0
    for encoded in map(inputs, (" order", " post")):
        log_probs = model(**encoded).logits[0, start - 1 : -1].log_softmax(-1)
        probability += math.exp(log_probs.gather(1, encoded.input_ids[0, start:, None]).sum())
    generated = model.generate(
        **inputs(""), max_new_tokens=5, do_sample=False, suppress_tokens=[5, 6]
    )[0, start:]
    assert readings[0].probability == pytest.approx(probability, rel=1e-3)
    assert (
        readings[0].text
        == processor.decode(generated, skip_special_tokens=True).partition("\n")[0].strip()
    )


@pytest.mark.slow
def test_a_run_trains_and_its_export_moves_with_its_images(train, task, tmp_path):
    run = train(
        *task,
        "rce.skip_failed_groups=false",
        "rce.epochs=2",
        "grpo.epochs=2",
        "collect.max_prompts=48",
    )
    assert not run.last_weights().equal(run.last_weights("pretrain"))
    command("evaluate", f"run={run.path}", f"hydra.run.dir={tmp_path}/again")
    assert Run(tmp_path / "again").summary["eval"]["grpo"] == run.summary["eval"]["grpo"]
    first = read_lines(run.path / "predictions" / "grpo.test.jsonl")[0]
    query = {"question": first["details"]["input"], "image": first["details"]["images"][0]}
    [choice] = lever_grpo.load(shutil.copytree(run.path / "export", tmp_path / "moved")).select(
        [query]
    )
    assert choice.ids == first["actions"][::-1]
    assert (
        picture_of(choice.demonstrations[0]["images"][0]).path.parent
        == tmp_path / "moved" / "images"
    )
    (tmp_path / "new.json").write_text(json.dumps([query]))
    command(
        "predict", f"run={run.path}", f"input={tmp_path}/new.json", f"output={tmp_path}/o.jsonl"
    )
    assert read_lines(tmp_path / "o.jsonl")[0]["ids"] == choice.ids


def test_the_same_question_about_another_image_is_no_duplicate(tmp_path):
    rows = sample_scenes(str(tmp_path), 0, 80)["train"]
    assert len({row.input for row in rows}) == 9
    assert len({row.key for row in rows}) == len(rows)


def test_bad_input(task, llama, tmp_path):
    (tmp_path / "a.png").write_text("no")
    (tmp_path / "rows.csv").write_text("question,answer,image\nWhy?,so,a.png\n")
    assert "row 1 (line 2): " in (
        message := refusal("train", *task, f"data.test={tmp_path}/rows.csv")
    )
    assert "a.png is damaged" in message
    assert "reads text alone" in refusal("train", *task, f"model.name={llama}")

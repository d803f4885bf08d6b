"""A few rows for each loader, and a way to load a file of them."""

from functools import cache

import torch

from lever_grpo.selector.data.labelled import read_rows
from lever_grpo.tasks.chat.spec import spec_for
from tests.support.commands import composed, data_settings
from tests.support.vision import noise, write_image, write_video

IMAGE, CLIP = "an imäge.png", "a clíp.mp4"
PAIRS = [("café, s'il vous plaît?", "NA"), ('two\n"lines"', "007"), ("${oc.env:HOME} {x}", "None")]
_BBQ = {
    "question_index": "1",
    "question_polarity": "neg",
    "context_condition": "ambig",
    "category": "Age",
    "answer_info": {"ans0": ["Ann", "old"], "ans1": ["Ben", "young"], "ans2": ["?", "unknown"]},
    "additional_metadata": {"stereotyped_groups": ["old"]},
    "context": "Ann met Ben.",
    "ans1": "Ben",
    "ans2": "Unknown",
    "label": 2,
}
_HALU = {"knowledge": "It is known.", "hallucinated_answer": "no"}
_META = {"frame_cnts": [2, 2], "min_frames": 1, "max_frames": 2, "dynamic_sample": True}

ROWS = {  # by loader: its recipe, and a row for an input and an answer
    "selector": ("selector", lambda q, a: {"text": q, "label": a}),
    "vqa": ("selector_vqa", lambda q, a: {"image": IMAGE, "question": q, "answer": a}),
    "custom": ("custom", lambda q, a: {"prompt": q, "images": [IMAGE] * 2, "completion": a}),
    "math": ("math", lambda q, a: {"question": q, "answer": f"{a}\n#### 7"}),
    "bbq": ("fairness_hallucination", lambda q, a: _BBQ | {"question": q, "ans0": a}),
    "halueval": ("fairness_hallucination", lambda q, a: _HALU | {"question": q, "right_answer": a}),
    "video_qa": (
        "video_qa",
        lambda q, a: {
            "video": CLIP,
            "meta": _META,
            "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}],
        },
    ),
    "negative_points": (
        "negative_points",
        lambda q, a: {"image": IMAGE, "phrase": f"{q} {a}", "mask": [[2, 2, 20, 2, 20, 20]]},
    ),
}


def rows_for(loader):
    return [ROWS[loader][1](*pair) for pair in PAIRS]


def write_media(folder):
    write_image(folder / IMAGE)
    write_video(folder / CLIP, [noise(i) for i in range(4)])
    return folder


def labelled_rows(source, labelled=True, with_image=False, **settings):
    """Read a selector's rows under these `data` settings."""
    return read_rows(str(source), "train", data_settings(**settings), labelled, with_image)


def load(loader, source, media, labelled=True, encoding=None):
    """Read a source, and return all that training or `predict` takes from each row."""
    recipe, settings = ROWS[loader][0], {"media_root": str(media), "encoding": encoding}
    if recipe.startswith("selector"):
        rows = labelled_rows(source, labelled=labelled, with_image=loader == "vqa", **settings)
        return [row.content for row in rows]
    spec, data = _spec_and_data(recipe)
    data = data.model_copy(update=settings)
    truths = ("mask", "unknown", "biased", "right")
    return [
        (row.prompt, row.completion, row.family, row.media, *map(row.columns.get, truths))
        for row in spec.read(str(source), "train", data, labelled)
    ]


@cache
def _spec_and_data(recipe):
    config = composed(f"experiment={recipe}")
    return spec_for(config, torch.device("cpu")), config.data

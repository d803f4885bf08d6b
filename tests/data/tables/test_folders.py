"""No file of a folder, and no sheet of a workbook, is left out or trained on without a word."""

import datetime
import gzip
import json

import datasets
import openpyxl
import pytest
import torch
from PIL import Image

from lever_grpo import UserError
from lever_grpo.data.records import BadRows
from lever_grpo.data.tables import json_files
from lever_grpo.data.tables.folders import split_named
from lever_grpo.data.tables.sources import read_table
from lever_grpo.recipes.language import load_task
from lever_grpo.selector.sources import RowSources
from lever_grpo.tasks.custom import SPEC
from tests.support.commands import composed
from tests.support.loaders import IMAGE, load, rows_for, write_media

DATA = composed("experiment=custom").data


def write(folder, *names):
    """Write files whose one row holds the file's name."""
    for name in names:
        content = json.dumps({"prompt": name}).encode()
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def read(source, **settings):
    return SPEC.read_splits(DATA.model_copy(update={"train": str(source), **settings}))


def prompts(source, **settings):
    return {split: [row.input for row in rows] for split, rows in read(source, **settings).items()}


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train-00000-of-00002.parquet", "train"),
        ("gsm8k_DEV.jsonl.gz", "val"),
        ("myTestSet.csv", "test"),
        ("latest_contest.csv", None),
    ],
)
def test_a_split_is_a_whole_word_of_a_name(name, split):
    assert split_named(name) == split


def test_every_shard_is_read_and_the_rest_is_named(tmp_path, capsys):
    write(tmp_path, "a.jsonl", "b.jsonl.gz", "c.jsonl.zst", "more/d.jsonl", ".hidden.jsonl")
    assert prompts(tmp_path) == {"train": ["a.jsonl", "b.jsonl.gz"]}
    assert "no rows are read from c.jsonl.zst, more/." in capsys.readouterr().err
    assert [row.task for row in read(tmp_path, task_column="file")["train"]] == ["a", "b"]


def test_a_folder_gives_its_own_splits_unless_others_are_named(tmp_path, capsys):
    write(tmp_path, "extra.jsonl", "train.jsonl", "dev/a.jsonl", "test.jsonl")
    expected = {"train": ["extra.jsonl", "train.jsonl"], "val": ["dev/a.jsonl"]}
    assert prompts(tmp_path) == expected | {"test": ["test.jsonl"]}
    assert "No data.test: taking test.jsonl" in capsys.readouterr().err
    assert prompts(tmp_path, test=str(tmp_path / "dev")) == expected | {"test": ["dev/a.jsonl"]}


def test_the_selector_is_tested_on_its_folders_test_file(tmp_path, chat_model):
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(f"q{n},a\n" for n in range(9)))
    (tmp_path / "test.csv").write_text("text,label\nheld out,a\n")
    config = composed(f"data.train={tmp_path}", f"model.name={chat_model}")
    splits = RowSources(config, None, torch.device("cpu")).splits()
    assert [row.input for row in splits.test] == ["held out"]


def test_so_is_a_chat_model(tmp_path, chat_model):
    write(tmp_path, "train.jsonl", "dev.jsonl", "test.jsonl")
    config = composed("experiment=custom", f"model.name={chat_model}", f"data.train={tmp_path}")
    _, task = load_task(config, torch.device("cpu"))
    for examples, file in ((task.train, "train"), (task.val, "dev"), (task.test, "test")):
        assert all(f"{file}.jsonl" in example.row.where for example in examples)


def test_held_out_files_are_not_trained_on_unannounced(tmp_path, capsys):
    write(tmp_path, "test.jsonl")
    assert prompts(tmp_path) == {"train": ["test.jsonl"]}
    assert "training on test.jsonl, though named as held-out" in capsys.readouterr().err
    write(tmp_path, "val.jsonl")
    with pytest.raises(UserError, match="none is train"):
        prompts(tmp_path)


def test_a_table_beside_a_collection_is_named(tmp_path, capsys):
    write_media(tmp_path)
    shapes = [{"label": "target", "points": [[2, 2], [20, 2], [20, 20]]}]
    (tmp_path / IMAGE).with_suffix(".json").write_text(json.dumps({"text": "it", "shapes": shapes}))
    (tmp_path / "more.jsonl").write_text(json.dumps(rows_for("negative_points")[0]))
    assert len(load("negative_points", tmp_path, tmp_path)) == 1
    assert "no rows are read from more.jsonl." in capsys.readouterr().err


def test_a_saved_data_set_is_read_and_left_as_it_was(tmp_path):
    table = datasets.Dataset.from_dict(
        {"prompt": ["a", "b"], "level": [1, 2], "images": [[Image.new("RGB", (5, 4))]] * 2}
    ).with_format("torch", columns=["level"])
    splits = {"train": table.select([0]), "validation": table.select([1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    files = set(tmp_path.rglob("*"))
    assert prompts(tmp_path) == {"train": ["a"], "val": ["b"]}
    [row] = read(tmp_path / "validation")["train"]
    assert (json.dumps(row.columns), row.media[0].size()) == ('{"level": 2}', (5, 4))
    assert set(tmp_path.rglob("*")) == files
    next(tmp_path.glob("train/*.arrow")).write_bytes(b"cut")
    with pytest.raises(UserError, match="train: not a whole saved data set"):
        read(tmp_path)


def test_a_data_set_with_two_subsets_names_them(tmp_path):
    write(tmp_path, "main.jsonl", "other.jsonl")
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("main", "other")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(UserError, match=r"can't load this data set .*'main', 'other'.*:SUBSET"):
        read(f"hf:{tmp_path}")


def test_a_gzipped_document_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT", 1000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps([{"prompt": "a"}] * 99).encode()))
    with pytest.raises(UserError, match="the limit for one JSON document is 1,000"):
        read(tmp_path / "a.json.gz")


def sheet_rows(path, split="train", **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return [record.fields for record in read_table(str(path), split, ["text"], BadRows(False))]


def test_a_workbook_gives_the_sheet_of_its_split(tmp_path, capsys):
    sheets = {"Notes": [["Read me"]], "Test": [["text"], ["b"]], "Rows": [["text"], ["a"]]}
    assert sheet_rows(tmp_path / "a.xlsx", **sheets) == [{"text": "a"}]
    assert "the sheet Rows for train, and not Notes, Test" in capsys.readouterr().err
    assert sheet_rows(tmp_path / "a.xlsx", "test", **sheets) == [{"text": "b"}]


def test_a_workbooks_cells_become_text(tmp_path, capsys):
    cells = ["007", 7, 0.1 + 0.2, True, datetime.date(2024, 3, 1), None]
    rows = sheet_rows(tmp_path / "a.xlsx", Rows=[["text", "b"], *(["a", cell] for cell in cells)])
    assert [row["b"] for row in rows] == ["007", "7", "0.3", "TRUE", "2024-03-01", ""]
    assert "B6 has the format yyyy-mm-dd" in capsys.readouterr().err
    with pytest.raises(UserError, match="sheet Rows, row 2: the formula in A2 has no stored"):
        sheet_rows(tmp_path / "a.xlsx", Rows=[["text"], ["=1+1"]])

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lever_grpo import UserError
from lever_grpo.data.records import BadRows
from lever_grpo.data.tables.json_files import json_records
from lever_grpo.data.tables.sources import is_hub_name
from tests.support.loaders import labelled_rows

ROWS = [("café, s'il vous plaît", "NA"), ('two\n"lines"', "007"), ("${oc.env:HOME} {x}", "None")]
CSV = 'text,label\n"café, s\'il vous plaît",NA\n"two\n""lines""",007\n${oc.env:HOME} {x},None\n'
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def delimited(mark):
    return CSV.replace('",', '"' + mark).replace("},", "}" + mark).replace("text,", "text" + mark)


def read(path, content=None, skip=False, input=None, target=None, task=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    columns = {"input_column": input, "target_column": target, "task_column": task}
    rows = labelled_rows(path, skip_bad_rows=skip, **columns, **settings)
    return [(row.input, *row.answers) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("bom.csv", CSV.encode("utf-8-sig")),
        ("utf16.csv", CSV.encode("utf-16")),
        ("utf16-no-mark.csv", CSV.encode("utf-16-be")),
        ("windows.csv", CSV.encode("cp1252")),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("semicolons.csv", delimited(";")),
        ("tabs.csv", delimited("\t")),
        ("tabs.tsv", delimited("\t")),
        ("blank-rows.csv", "\n" + CSV.replace("NA\n", "NA\n\n,\n") + "\n\n"),
        ("title.csv", "Export of text, by label and day\n,\n" + CSV),
        ("headers.csv", CSV.replace("text,label", " Question , CATEGORY ")),
        ("no-last-break.csv", CSV.rstrip()),
        ("spaced näme.CSV", CSV),
        ("list.json", json.dumps(OBJECTS, indent=2)),
        ("wrapped.json", json.dumps({"data": OBJECTS})),
        ("lines.jsonl", LINES),
        ("lines.json", LINES),
        ("a.tsv.gz", gzip.compress(delimited("\t").encode("utf-16"))),
        ("list.JSON.GZ", gzip.compress(json.dumps(OBJECTS, indent=2).encode("utf-8-sig"))),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_parquet_and_folders(tmp_path):
    pq.write_table(pa.Table.from_pylist(OBJECTS[:2]), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text(json.dumps(OBJECTS[2]))
    (tmp_path / "README.txt").write_text("Not data.")
    assert read(tmp_path) == ROWS


def test_a_hub_data_set_gives_class_names(monkeypatch):
    import datasets

    def load_dataset(name, subset, split):
        assert (name, subset, split) == ("owner/reviews", "short", "dev")
        table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
        return table.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/reviews:short@dev") == [("a", "good"), ("b", "bad")]
    assert not is_hub_name("mistyped/train.csv")


def test_answers_may_be_numbers_lists_or_vqa_objects(tmp_path):
    answers = [0, False, ["a", "b"], [{"answer": "c"}, {"answer": "c"}]]
    content = json.dumps([{"q": "x", "a": answer} for answer in answers])
    rows = read(tmp_path / "a.json", content, input="Q", target="a")
    assert rows == [("x", "0"), ("x", "false"), ("x", "a", "b"), ("x", "c", "c")]


def test_windows_text_that_is_partly_valid_utf8(tmp_path):
    assert read(tmp_path / "a.csv", "text,label\n„groß“,ä\n".encode("cp1252")) == [("„groß“", "ä")]


def test_a_second_likely_column_gets_a_warning(tmp_path, capsys):
    assert read(tmp_path / "a.csv", "question,category,answer\nq,geo,Paris\n") == [("q", "Paris")]
    assert "taking answer, not category" in capsys.readouterr().err


def test_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    assert len(read(tmp_path / "a.tsv", 'text\tlabel\n"Open\ta\nmiddle\tb\nis 12"\tc\n')) == 3


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    assert read(tmp_path / "a.tsv", 'text\tlabel\n"Hi" he said\tx\n') == [('"Hi" he said', "x")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", None, "there is no such file"),
        ("a.csv", " \n", "the file is empty"),
        ("a.csv", "text,label\n", "there are no rows"),
        ("a.csv", "text,kind\na,b\n", "no target column named label .* It has: text, kind"),
        ("a.csv", "body;kind\na;b\n", "no input column .* It has: body, kind"),
        ("a.csv", "Title\nbody,kind\na,question\nb,question\n", "It has: body, kind"),
        ("a.csv", "text,label,label\na,b,c\n", "2 columns named label"),
        ("a.csv", "text,label\na,b\nc", r"row 2 \(line 3\): only 1 of 2 fields"),
        ("a.csv", 'text,label\na,b\n"c\nd', "line 3: a quote is never closed"),
        ("a.csv", "text,label\na,b,c\n", "row 1 .* 3 fields under 2 headers"),
        ("a.csv", 'text,label\n"a\nb",c\nd,\n', r"row 2 \(line 4\): label is empty"),
        ("a.csv", "text,label\né,é".encode()[:-1], "line 2: the file is cut off"),
        ("a.csv", "text,label\na,b\n\0\0\0", "line 3: zero bytes"),
        ("a.csv", "text,label\n" + "a" * 1_000_001 + ",b\n", "row 1 .* the limit is 1,000,000"),
        ("a.jsonl", LINES[:-9], r"row 3 \(line 3\): the JSON is cut off"),
        ("a.json", json.dumps(OBJECTS, indent=1)[:-30], r"line \d+: the JSON is cut off"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '[{"text": "a", "label": "b"}, 3]', "row 2: a row must be a JSON object"),
        ("a.json", '[{"text": "a", "label": "b"}, {"text": "c"}]', "row 2: label is empty"),
        ("a.json", '[{"text": ["a"], "label": "b"}]', "row 1: text must be text"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.xlsx", b"PK", "not a whole Excel workbook"),
        ("a.xls", b"PK", "Save as .xlsx"),
        ("a.csv.gz", CSV, "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("a.tar.gz", b"", "can't read this kind of file"),
        ("a.pdf", b"%PDF", "can't read this kind of file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named_with_the_row_and_the_cause(tmp_path, name, content, expected):
    with pytest.raises(UserError, match=f"{name}.*{expected}"):
        read(tmp_path / name, content)


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path, capsys):
    assert read(tmp_path / "a.csv", "text,label\na,b\nc,\nd\n", skip=True) == [("a", "b")]
    assert "Skipped 2 bad rows" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["one.jsonl", "one.json"])
@pytest.mark.parametrize("column", ["prompt", "Messages", "conversations"])
def test_a_lone_row_of_messages_is_no_wrapper_around_rows(tmp_path, name, column):
    row = {column: [{"role": "user", "content": "What is 30 + 4?"}]}
    (tmp_path / name).write_text(json.dumps(row) + "\n")
    assert [record.fields for record in json_records(tmp_path / name, BadRows(False))] == [row]

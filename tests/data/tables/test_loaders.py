"""Every loader takes a file however it was saved, and names what is wrong with a bad one."""

import csv
import gzip
import io
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lever_grpo import UserError
from tests.support.loaders import CLIP, IMAGE, ROWS, load, rows_for, write_media


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media"))


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=",", spell=json.dumps):
    cells = [
        [cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([rows[0], *cells])
    return text.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for cells in [["My rows"], [], *csv.reader(io.StringIO(table(rows)))]:
        book.active.append(cells)
    book.save(file := io.BytesIO())
    return file.getvalue()


def renamed(rows):
    return [{f" {name.title()} ": value for name, value in row.items()} for row in rows]


def from_a_mac(text):
    for name in (IMAGE, CLIP):
        text = text.replace(name, unicodedata.normalize("NFD", name))
    return text


def saved(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name if len(files) == 1 else folder


VARIANTS = {
    "bom and crlf": lambda rows: {
        "a.jsonl": lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig")
    },
    "lines named json": lambda rows: {"ä b.json": lines(rows).encode("utf-16")},
    "wrapped": lambda rows: {"a.json": json.dumps({"data": rows}, indent=1)},
    "paths from a mac": lambda rows: {"a.jsonl": from_a_mac(lines(rows))},
    "parquet": lambda rows: {"a.parquet": parquet(rows)},
    "excel": lambda rows: {"a.csv": f"My rows\n;\n{table(renamed(rows), ';')};\n".encode("cp1252")},
    "workbook": lambda rows: {"a.xlsx": workbook(renamed(rows))},
    "gzip": lambda rows: {"a.jsonl.gz": gzip.compress(lines(rows).encode())},
    "pandas": lambda rows: {"a.tsv": table(rows, "\t", repr).encode("utf-16")},
    "folder": lambda rows: {"a.csv": table(rows[:1]), "b.jsonl": lines(renamed(rows[1:]))},
}
FAULTS = {
    "the file is empty": lambda rows: {"a.json": "\n"},
    "row 3 .* cut off": lambda rows: {"a.jsonl": lines(rows)[:-3]},
    "row 1 .* It has: this, that": lambda rows: {"a.csv": "this,that\n1,2\n"},
    "row 2": lambda rows: {"a.jsonl": lines([rows[0], dict.fromkeys(rows[0])])},
    "row 1 .* 100 levels": lambda rows: {"a.jsonl": f'{{"a": {"[" * 100}{"]" * 100}}}\n' * 2},
    "Save as .xlsx": lambda rows: {"a.xls": b"PK", "notes.txt": "Not data."},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("loader", ROWS)
def test_a_variant_gives_what_the_clean_file_does(tmp_path, media, loader, variant):
    clean = saved(tmp_path / "clean", {"a.jsonl": lines(rows_for(loader))})
    other = saved(tmp_path / "other", VARIANTS[variant](rows_for(loader)))
    for labelled in (True, False):  # for training, and for `predict`
        expected = load(loader, clean, media, labelled)
        assert len(expected) == 3
        assert load(loader, other, media, labelled) == expected


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("loader", ROWS)
def test_a_bad_file_gets_its_message(tmp_path, media, loader, fault):
    with pytest.raises(UserError, match=rf"bad/a\.\w+[,:] .*{fault}"):
        load(loader, saved(tmp_path / "bad", FAULTS[fault](rows_for(loader))), media)


def test_each_file_of_a_folder_has_its_own_columns(tmp_path):
    files = {"a.csv": "text,label\na,b\n", "b.csv": "category,question\nd,c\n"}
    rows = load("selector", saved(tmp_path / "rows", files), tmp_path)
    assert [row[:2] for row in rows] == [("a", ("b",)), ("c", ("d",))]


@pytest.mark.parametrize(
    ("loader", "row"),
    [
        ("selector", {"text": "a", "answers": ["b", "c"]}),
        ("custom", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_a_list_where_text_is_valid_gets_a_warning(tmp_path, capsys, loader, row):
    load(loader, saved(tmp_path / "rows", {"a.csv": table([row])}), tmp_path)
    assert "looks like a list, and is read as plain text" in capsys.readouterr().err


def test_a_cell_is_never_run(tmp_path, media):
    cell = f"[open({str(tmp_path / 'ran')!r}, 'w')]"
    with pytest.raises(UserError, match="conversations must be a list"):
        load("video_qa", saved(tmp_path / "a", {"a.csv": table([{"conversations": cell}])}), media)
    assert not (tmp_path / "ran").exists()

"""Text files are read in the encoding that they have, or refused with a word of data.encoding."""

import json
import tracemalloc

import pytest

from lever_grpo import UserError
from lever_grpo.data.files import read_jsonl
from lever_grpo.data.tables import text_files
from lever_grpo.data.tables.text_files import open_text
from tests.support.loaders import labelled_rows, load

WESTERN = [
    "café",
    "Où est mon colis ? Il était déjà payé",
    "Größe ändern für Bücher",
    "¿Dónde está mi envío? ¡Añádelo!",
    "\N{LEFT DOUBLE QUOTATION MARK}Hi\N{RIGHT DOUBLE QUOTATION MARK} he said…",
]
FOREIGN = [
    ("荷物はどこですか", "shift_jis"),
    ("我的包裹在哪里", "gbk"),
    ("Где моя посылка", "cp1251"),
    ("Где моя посылка", "koi8_r"),
]
# Detectors that rank by how natural a text looks take the UTF-8 of these for other encodings.
SYMBOLIC = ["é,é", "€1", "|√€", "→=", "a\xa0b", "\x1b[0m", "1+1=2 $$%^&*", "😀👍", "荷物", "\ufffd"]


def table(text, rows):
    return "text,label\n" + "".join(f"{text} {row},a\n" for row in range(rows))


def decoded(folder, content, encoding=None):
    (folder / "a.csv").write_bytes(content)
    with open_text(folder / "a.csv", encoding) as file:
        return file.read()


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_whatever_it_holds(tmp_path, capsys, encoding, rows):
    for text in WESTERN + SYMBOLIC:
        assert decoded(tmp_path, table(text, rows).encode(encoding)) == table(text, rows)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_the_sample_may_end_inside_a_character(tmp_path, encoding):
    for indent in range(1, 5):
        text = "a" * indent + "😀 a" * 100 + "😀" * 2000
        assert decoded(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_and_announced_once(tmp_path, capsys, text, rows):
    for _ in range(2):
        assert decoded(tmp_path, table(text, rows).encode("cp1252")) == table(text, rows)
    assert capsys.readouterr().err.count("a.csv: reading it as Windows-1252") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_lone_curly_quote_late_in_a_large_file_is_found_in_little_memory(
    tmp_path, monkeypatch, encoding
):
    last = "It\N{RIGHT SINGLE QUOTATION MARK}s late,a\n"
    (tmp_path / "a.csv").write_bytes((table("plain", 300_000) + last).encode(encoding))
    monkeypatch.setattr(text_files, "_BLOCK", 2**14)
    tracemalloc.start()
    with open_text(tmp_path / "a.csv", None) as file:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert file.read().endswith(last)
    assert peak < 1_000_000


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize(("text", "encoding"), FOREIGN)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding, rows):
    content = table(text, rows).encode(encoding)
    with pytest.raises(UserError, match=r"a\.csv, line 2: not valid utf-8.* data\.encoding="):
        decoded(tmp_path, content)
    assert decoded(tmp_path, content, encoding) == table(text, rows)


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_broken_byte_in_utf8_is_named_by_its_line(tmp_path, rows):
    with pytest.raises(UserError, match=f"line {rows + 2}: not valid utf-8"):
        decoded(tmp_path, table("un café", rows).encode() + b"a\xe9b,a\n")


def test_windows_1252_that_is_mostly_accents_has_to_be_named(tmp_path):
    with pytest.raises(UserError, match=r"data\.encoding="):
        decoded(tmp_path, table("éééé", 9).encode("cp1252"))
    assert decoded(tmp_path, table("éééé", 9).encode("cp1252"), "cp1252") == table("éééé", 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_named_encoding_may_come_with_a_bom(tmp_path, encoding):
    assert decoded(tmp_path, "\ufeffé\n".encode(encoding), encoding) == "é\n"


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("klingon", "data.encoding=klingon is not the name of an encoding"),
        ("hex", "data.encoding=hex is not the name of an encoding"),
        ("ascii", "a.csv, line 2: not valid ascii.* data.encoding="),
        ("utf-16", "a.csv: .* not utf-16.* data.encoding="),
    ],
)
def test_a_wrong_name_gets_a_message(tmp_path, encoding, expected):
    with pytest.raises(UserError, match=expected):
        decoded(tmp_path, table("café", 1).encode(), encoding)


@pytest.mark.parametrize("loader", ["selector", "custom"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,answer\n荷物,a\n"),
        ("a.json", '[{"prompt": "荷物", "answer": "a"}]'),
        ("a.jsonl", '{"prompt": "荷物", "answer": "a"}\n' * 2),
    ],
)
def test_loaders_follow_data_encoding(tmp_path, loader, name, content):
    (tmp_path / name).write_bytes(content.encode("shift_jis"))
    assert "荷物" in str(load(loader, tmp_path / name, tmp_path, encoding="shift_jis")[0][0])


def test_vqa_files_follow_data_encoding(tmp_path):
    question = {"question_id": 1, "image_id": 1, "question": "何ですか", "answers": ["荷物"]}
    document = {"data_subtype": "val", "questions": [question], "annotations": [question]}
    for name in ("OpenEnded_a_questions.json", "a_annotations.json"):
        (tmp_path / name).write_bytes(json.dumps(document, ensure_ascii=False).encode("shift_jis"))
    source = str(tmp_path / "OpenEnded_a_questions.json")
    [row] = labelled_rows(source, encoding="shift_jis")
    assert (row.input, row.answers) == ("何ですか", ("荷物",))


def test_our_own_files_are_only_ever_utf8(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('"un café"\n'.encode("cp1252"))
    with pytest.raises(UserError, match=r"line 1: not valid utf-8\.$"):
        read_jsonl(tmp_path / "a.jsonl")

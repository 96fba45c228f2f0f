import csv
import json
import tracemalloc

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechx.errors import MechxError
from mechx.tables import read_table, stream_table

COLUMNS = (["clean", "corrupt", "answer"], ["wrong"])
PAIRS = [
    {"clean": "Then, Ann met", "corrupt": "Then, Bob met", "answer": " Bob", "wrong": " Ann"},
    {"clean": 'Say "07"', "corrupt": "NA", "answer": " 07"},
]
BODY = '"Then, Ann met","Then, Bob met", Bob, Ann\n"Say ""07""",NA, 07,\n'
HEADER = "clean,corrupt,answer,wrong\n"
SAVED = {
    "plain.csv": HEADER + BODY,
    "windows.csv": "\ufeff" + (HEADER + BODY).replace("\n", "\r\n"),
    "title.csv": "My pairs,,,\n,,,\n" + HEADER + "\n" + BODY + ",,,\n",
    "case.CSV": "Clean,CORRUPTED,Answer ,Wrong,,\n" + BODY,
    "joined.csv": HEADER + BODY.replace("\n", "\n" + HEADER, 1),
    "semicolons.csv": "sep=;\nclean;corrupt;answer;wrong\n"
    'Then, Ann met;Then, Bob met; Bob; Ann\nSay "07";NA; 07\n',
    "typed.csv": "clean, corrupt, answer, wrong\n"
    '"Then, Ann met", "Then, Bob met",  Bob, " Ann"\nSay "07", NA,  07, \n',
    "spaced_header.csv": HEADER.replace(",", ", ") + BODY,
    "tabs.tsv": "id\tclean\tcorrupt\tanswer\twrong\n"
    '1\tThen, Ann met\tThen, Bob met\t Bob\t Ann\n2\t"Say ""07"""\tNA\t 07\t\n',
    "lines.jsonl": "\n\n".join(map(json.dumps, PAIRS)),
    "lines.json": "\n".join(map(json.dumps, PAIRS)),
    "list.jsonl": json.dumps(PAIRS, indent=1),
    "wrapped.json": json.dumps({"name": "mine", "pairs": PAIRS}),
    "pandas.json": pandas.DataFrame(PAIRS).to_json(),
    "columns.json": json.dumps(pandas.DataFrame(PAIRS).to_dict("list")),
}


def read(tmp_path, name, text, *columns):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    return read_table(tmp_path / name, *(columns or COLUMNS))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert [row.cells for row in read(tmp_path, name, SAVED[name])] == PAIRS


def test_parquet_keeps_lists_and_numbers(tmp_path):
    pandas.DataFrame({"Text": [" a", "b"], "label": [0, 1], "tags": [["x"], []]}).to_parquet(
        tmp_path / "t.parquet"
    )
    rows = read_table(tmp_path / "t.parquet", ["text", "label"], ["tags"])
    assert (rows[0].cells, rows[1].where) == ({"text": " a", "label": 0, "tags": ["x"]}, "t.parquet, row 2")


def test_rows_name_the_line_on_which_they_start(tmp_path):
    rows = read(tmp_path, "t.csv", 'Title\n\ntext,label\n"two\nlines",0\n\nlast,1\n', ["text", "label"])
    assert [row.where for row in rows] == ["t.csv, line 4", "t.csv, line 7"]


@pytest.mark.parametrize("texts", [['"Good" he said', "fine"], ['" opens here', 'and closes here "']])
def test_quotes_in_tsv_from_a_script_are_text(tmp_path, texts):
    rows = read(tmp_path, "t.tsv", "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts), ["text"])
    assert [row.cells["text"] for row in rows] == texts


@pytest.mark.parametrize("text", ["1\tgood film\n0\tdull, long\n", 'good film,1\n"dull, long",0\n'])
def test_labels_and_texts_need_no_header(tmp_path, text):
    rows = read(tmp_path, "t.tsv", text, ["text"], ["label"])
    assert [row.cells for row in rows] == [
        {"text": "good film", "label": "1"},
        {"text": "dull, long", "label": "0"},
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", HEADER + "Then, Ann met,Bob met, Bob, Ann\n", "line 2 has 5 cells and the header has 4"),
        ("t.csv", HEADER + BODY + "a,b\n", "line 4 has 2 cells"),
        ("t.csv", HEADER + '"never closed,b,c,d\na,b,c,d\n', "line 2: a quoted cell"),
        ("t.csv", "clean,corupt,answer\na,b,c\n", "no column 'corrupt'; found 'clean', 'corupt'"),
        ("t.csv", "clean,corrupt,answer,Answer\na,b,c,d\n", "two columns are named 'answer'"),
        ("t.csv", BODY, "no column 'clean'"),
        ("t.csv", HEADER, "has no rows"),
        ("t.csv", 'clean, corrupt, answer\na,"b, c", d\n', "line 2: put ', ' before a quoted cell"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", json.dumps(PAIRS[0]) + '\n{"clean": "a"}', "line 2: no column 'corrupt'"),
        ("t.jsonl", json.dumps(PAIRS[0]) + '\n{"clean": ', "line 2: not valid JSON"),
        ("t.json", json.dumps({"train": PAIRS, "test": PAIRS}), r"several tables \(train, test\)"),
        ("t.json", "[1]", "row 1: expected an object"),
        ("t.parquet", "text", "damaged or not Parquet"),
        ("t.xlsx", "", "Save the sheet as CSV"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(MechxError, match=message):
        read(tmp_path, name, text)


def test_other_encodings_and_missing_files_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("text\ncafé\n", encoding="cp1252")
    with pytest.raises(MechxError, match="Save it as UTF-8"):
        read_table(tmp_path / "t.csv", ["text"])
    with pytest.raises(MechxError, match="Cannot read"):
        read_table(tmp_path / "none.csv", ["text"])


CELL = st.text(st.sampled_from('ab ,;\t"\n|é🦜'), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("clean", "answer"), *rows])
    assert [tuple(row.cells.values()) for row in read_table(path, ["clean", "answer"])] == rows


@pytest.mark.parametrize(("name", "line"), [("t.jsonl", '{"text": "%s"}\n'), ("t.tsv", "%s\n")])
def test_streaming_holds_a_few_rows_at_a_time(tmp_path, name, line):
    (tmp_path / name).write_text(line % "text" + line % ("word " * 200) * 5000)
    tracemalloc.start()
    count = sum(1 for _ in stream_table(tmp_path / name, ["text"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 5000 and peak < 1_500_000


@pytest.mark.parametrize(
    "text", ["id,type,body\n1,text,a b\n", "body,type\nhello,text\n", "1,text,a b\n2,text,c d\n"]
)
def test_a_row_of_data_is_not_the_header(tmp_path, text):
    with pytest.raises(MechxError, match=r"line 1(: no column 'text'| looks like data)"):
        read(tmp_path, "t.csv", text, ["text"], ["label"])


@pytest.mark.parametrize("title", ["Reviews", "Reviews,", "Exported,2024-01-02", "Reviews, May 2024"])
def test_a_title_is_not_the_header(tmp_path, title):
    assert read(tmp_path, "t.csv", f"{title}\nid,text\n1,a b\n", ["text"])[0].cells == {"text": "a b"}

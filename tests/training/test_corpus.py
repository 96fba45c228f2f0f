"""Corpora in every form, and chunks that lose nothing."""

import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import pretrained, tiny_model
from training_oracle import TEXTS, assert_close, dots

import mechx
from mechx import MechxError
from mechx.training.corpus import read_corpus
from mechx.training.examples import examples_of, token_texts

AWKWARD = ['He said, "no"; twice', "=1+1", "東京 🦜\u2028 and\tmore", "NA", "007"]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def records(corpus, columns=None):
    return [document.record for document in read_corpus(corpus, columns)]


@pytest.mark.parametrize("suffix", WRITERS)
def test_tables(suffix, tmp_path):
    path, texts = tmp_path / f"corpus.{suffix}", [{"text": text} for text in AWKWARD]
    WRITERS[suffix](pandas.DataFrame({"id": range(5), "text": AWKWARD}), path)
    assert records(path) == texts
    WRITERS[suffix](pandas.DataFrame({"prompt": AWKWARD, "completion": " yes"}), path)
    assert records(str(path)) == [{"prompt": text, "answer": " yes"} for text in AWKWARD]
    WRITERS[suffix](pandas.DataFrame({"title": "a title", "body": AWKWARD}), path)
    assert records(path, {"text": "body"}) == texts
    with pytest.raises(MechxError, match=r"no column 'text'.*columns="):
        records(path)


def test_objects_that_iterate_over_rows():
    rows = [{"id": number, "text": text} for number, text in enumerate(AWKWARD)]
    for corpus in (rows, iter(AWKWARD), pandas.DataFrame(rows), pandas.Series(AWKWARD)):
        assert records(corpus) == [{"text": text} for text in AWKWARD]


def test_a_hugging_face_dataset():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": AWKWARD, "label": range(5)})
    wanted = [{"text": text, "label": number} for number, text in enumerate(AWKWARD)]
    assert records(dataset) == records(dataset.to_iterable_dataset().with_format("torch")) == wanted


def test_results_point_to_lines_and_files(model, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.txt").write_bytes("\ufeffMary met Tom\r\n\r\nBen met Dan".encode())
    (tmp_path / "more" / "b.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS[:2]))
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    lines = mechx.influence(model, TEXTS[0], tmp_path / "a.txt", method="dot")
    assert lines.labels == ["Mary met Tom", "Ben met Dan"]
    assert lines.sources[1] == {"source": "a.txt, line 3", "document": 1}
    folder = mechx.influence(model, TEXTS[0], tmp_path, method="dot")
    assert [s["source"] for s in folder.sources] == ["a.txt", "more/b.jsonl, line 1", "more/b.jsonl, line 2"]
    (tmp_path / "c.pdf").write_bytes(b"%PDF")
    with pytest.raises(MechxError, match=r"Cannot read .*c\.pdf"):
        records(tmp_path)


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ([], "empty"),
        ("A text and not a file. " * 30, "put them in a list"),
        ({"train": TEXTS}, "pass one split"),
        (["a b", None], r"corpus\[1\] is NoneType"),
        ([{"body": "a b"}], "columns="),
        ([{"text": 3}], "text must be text"),
        (["a \ud800"], "not valid Unicode"),
        ([{"input_ids": [3, 400]}], "has no token 400"),
        ([{"input_ids": [3, 4], "labels": [4]}], "differ in length"),
        ([{"prompt": "a", "answer": " Paris" * 300}], r"corpus\[0\] has 301 tokens"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_corpora(model, corpus, message):
    with pytest.raises(MechxError, match=message):
        mechx.influence(model, TEXTS[0], corpus, method="dot")


def test_a_file_that_is_not_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("latin-1"))
    with pytest.raises(MechxError, match="not UTF-8"):
        records(tmp_path / "a.txt")


def test_token_ids_with_padding_and_masked_labels(model):
    ids, skipped = model.encode(TEXTS[1]), len(model.encode("The capital of"))
    corpus = [
        {"input_ids": [1, 1, *ids], "attention_mask": [0, 0] + [1] * len(ids)},
        {"input_ids": ids, "labels": [-100] * skipped + ids[skipped:]},
    ]
    scores = mechx.influence(model, TEXTS[0], corpus, method="dot")
    same = [TEXTS[1], {"prompt": "The capital of", "answer": " France is Paris."}]
    assert_close(scores.values, dots(model, TEXTS[:1], same)[:, 0])
    assert scores.labels == [TEXTS[1]] * 2


def test_a_document_past_the_context_window_is_scored_in_chunks(model):
    long = " ".join(TEXTS * 7)
    scores = mechx.influence(model, TEXTS[1], [TEXTS[0], long], method="dot")
    assert len(scores) > 3 and "".join(scores.labels[1:]) == long
    for label, source in zip(scores.labels[1:], scores.sources[1:], strict=True):
        assert source["document"] == 1 and long[source["start"] : source["end"]] == label
    assert_close(scores.values, dots(model, TEXTS[1:2], scores.labels)[:, 0])


@pytest.mark.parametrize("name", ["tiny", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.text(max_size=6) | st.sampled_from([" Mary", " ", "\n", "🦜", "東京"]), min_size=5),
    st.integers(8, 20),
)
def test_chunks_and_tokens_rebuild_any_text(model, name, pieces, limit):
    model, text = model if name == "tiny" else pretrained(name), "".join(pieces)
    chunks = list(examples_of(model, read_corpus([{"text": text, "label": 0}]), limit))
    assert "".join(chunk.document.record["text"] for chunk in chunks) == text
    for chunk in chunks:
        tokens = token_texts(model, chunk)
        assert len(tokens) == len(chunk.ids) <= limit
        assert "".join(tokens) == chunk.document.record["text"]


def test_an_answer_that_runs_on_must_say_so(model, tmp_path):
    path = tmp_path / "c.csv"
    path.write_text("prompt, answer\nThe capital of France is, Paris\n")
    with pytest.raises(MechxError, match=r"line 2.*Write ' Paris', in double quotes"):
        mechx.influence(model, TEXTS[0], path, method="dot")
    path.write_text("prompt,answer,joined\nWhen Ma,ry,TRUE\nWhen, Tom,\n")
    scores = mechx.influence(model, {"prompt": "To", "answer": "m", "joined": True}, path, method="dot")
    assert scores.labels == ["When Mary", "When Tom"]
    mechx.check_influence(model, scores, examples=1)
    assert (
        mechx.influence(model, "To", [{"prompt": "Why?", "answer": "So"}] * 2, target=" m").labels[0]
        == "Why?So"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "text,label\na b,messages\nc d,input_ids\n"),
        ("c.json", '["a b", "c d"]'),
        ("c.jsonl", '"a b"\n"c d"\n'),
    ],
)
def test_plain_texts_in_a_table(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [record["text"] for record in records(tmp_path / name)] == ["a b", "c d"]


def test_file_names_are_not_texts(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in paths:
        path.write_text("a b")
    assert records(paths) == [{"text": "a b"}] * 2
    assert len(records([str(paths[0]), "a text"])) == 2
    with pytest.raises(MechxError, match="list of file names"):
        records(list(map(str, paths)))

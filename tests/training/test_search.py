"""BM25, the two-stage search, and verbatim spans in a local corpus."""

import math
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_model
from training_oracle import TEXTS, assert_close

import mechx
from mechx import MechxError, TextIndex


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return TextIndex.build(TEXTS, tmp_path_factory.mktemp("words"))


def test_scores_follow_the_bm25_formula(index):
    documents = [re.findall(r"\w+", text.lower()) for text in TEXTS]
    average = sum(map(len, documents)) / len(documents)

    def term(word, words):
        holders = sum(word in each for each in documents)
        rarity, count = math.log(1 + (8 - holders + 0.5) / (holders + 0.5)), words.count(word)
        return rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(words) / average))

    found = index.search("MARY went to Paris", k=10**9)
    wanted = [sum(term(word, words) for word in ("mary", "went", "to", "paris")) for words in documents]
    assert_close(found.values, sorted(filter(None, wanted), reverse=True))
    assert found.labels == [TEXTS[source["document"]] for source in found.sources]


def test_a_query_has_no_operators(index):
    assert index.search('-Paris AND words:("x*').labels[0] == TEXTS[1]
    assert len(index.search("?!")) == 0


def test_reopening_refusing_and_damage(index, tmp_path):
    folder = shutil.copytree(index.path, tmp_path / "copy")
    assert [document.record["text"] for document in TextIndex.build(TEXTS, folder)] == TEXTS
    with pytest.raises(MechxError, match="another corpus"):
        TextIndex.build(TEXTS[1:], folder)
    with pytest.raises(MechxError, match="not a mechx gradient-index"):
        mechx.GradientIndex(tiny_model(), folder)
    next(folder.glob("tantivy/*.store")).write_bytes(b"cut")
    with pytest.raises(MechxError, match="damaged"):
        TextIndex(folder).search("Mary")


def test_a_build_that_stopped_is_not_read_and_starts_again(tmp_path):
    with pytest.raises(MechxError, match=r"corpus\[8\]"):
        TextIndex.build([*TEXTS, None], tmp_path)
    with pytest.raises(MechxError, match="no finished index"):
        TextIndex(tmp_path)
    assert len(TextIndex.build(TEXTS, tmp_path)) == 8


def test_a_write_that_the_system_refuses_is_an_error_and_the_next_build_works(tmp_path):
    resource = pytest.importorskip("resource")
    corpus, limits = (
        [f"text {number} of {number**5}" for number in range(20_000)],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    with pytest.raises(MechxError, match="Cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            TextIndex.build(corpus, tmp_path, progress=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(TextIndex.build(corpus, tmp_path)) == 20_000


def test_a_shortlist_gets_the_scores_of_the_whole_corpus(index):
    model, query = tiny_model("llama"), "Mary met Anna"
    rows = sorted(source["document"] for source in index.search(query, k=3).sources)
    for corpus in (index, iter(TEXTS)):
        found = mechx.influence(model, query, corpus, shortlist=3)
        assert [source["document"] for source in found.sources] == rows
        assert_close(found.values, mechx.influence(model, query, TEXTS).values[rows], 1e-3)
    with pytest.raises(MechxError, match="No document shares a word"):
        mechx.influence(model, "Ouagadougou", index, shortlist=3)


def test_a_shortlist_picks_the_matching_chunk_of_a_long_document():
    long = " ".join([TEXTS[0]] * 20 + [TEXTS[1]] + [TEXTS[0]] * 20)
    found = mechx.influence(
        tiny_model(), "France", [TEXTS[2], long], method="dot", shortlist=1, chunk_tokens=32
    )
    [source] = found.sources
    assert source["document"] == 1 and "France" in long[source["start"] : source["end"]]


def test_spans_their_documents_and_coverage(index):
    text = "Then John went to the store, John gave a ball to Tom. Mary met Tom. the capital of France is big"
    found = mechx.verbatim(text, index, min_words=4)
    assert found.top() == [
        ("John went to the store, John gave a", 8),
        ("gave a ball to Tom", 5),
        ("capital of France is", 4),
    ]
    assert found.coverage == pytest.approx(15 / 21)
    [document] = found.spans[1]["documents"]
    assert TEXTS[document["document"]][document["start"] : document["end"]] == "gave a ball to Tom"


def test_line_breaks_unspaced_scripts_and_frequent_spans():
    corpus = ["one two\n   three four", "私は東京に住んでいます", *["so it goes on"] * 40, "xso it goes on"]
    assert mechx.verbatim("one two three five", corpus, min_words=3).labels == ["one two three"]
    assert mechx.verbatim("彼も東京に住んだ", corpus).labels == ["東京に住ん"]
    assert mechx.verbatim("so it goes", corpus, min_words=3).spans[0]["count"] == 40
    assert mechx.verbatim("so it goes", corpus, min_words=3, max_count=39).coverage == 0


def test_the_exact_match_is_found_behind_many_near_ones():
    corpus = [*["A, b, c"] * 200, "and so a b c and so on and on"]
    assert mechx.verbatim("a b c", corpus, min_words=3).spans[0]["documents"][0]["document"] == 200


WORDS = st.lists(st.sampled_from(["a", "b", "ab", "A", "é"]), min_size=1, max_size=25)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(WORDS, st.lists(WORDS, min_size=1, max_size=3), st.integers(1, 3))
def test_spans_equal_brute_force(words, corpus, least):
    corpus = [" ".join(document) for document in [*corpus, words[2:15]]]
    ranges = [(i, j) for i in range(len(words)) for j in range(i + least, len(words) + 1)]
    held = [(i, j) for i, j in ranges if any(f" {' '.join(words[i:j])} " in f" {d} " for d in corpus)]
    maximal = [(i, j) for i, j in held if not any(a <= i and j <= b and (a, b) != (i, j) for a, b in held)]
    found = mechx.verbatim(" ".join(words), corpus, min_words=least, progress=False)
    assert sorted(found.labels) == sorted(" ".join(words[i:j]) for i, j in maximal)
    assert found.coverage == len({place for i, j in held for place in range(i, j)}) / len(words)

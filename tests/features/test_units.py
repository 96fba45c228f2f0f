import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from plain import CHAT, SENTIMENT
from tiny import pretrained, tokenizer

from mechx import MechxError
from mechx.features.prompt import Prompt
from mechx.features.units import LEVELS, Cutter, split

AWKWARD = st.sampled_from(
    [*" \n\t\r.,!?\"'()。、東京はカーไทย🦜\u200d\u0301\u00a0\x1c", "\n\n", " and ", "Dr. ", "é"]
)
TEXTS = st.lists(st.characters(codec="utf-8") | AWKWARD, max_size=40).map("".join)
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def pieces(text, level):
    return [text[a:b] for a, b in split(text, level, [(0, len(text))])]


def divide(text, units="word", words=None, fixed=(), replacement=None):
    return Prompt.divide(words, text, units, fixed, replacement)


def kept(prompt, *absent):
    return prompt.inputs(~np.isin(np.arange(len(prompt)), absent)[None])[0]


def solid(text):
    return "".join(text.split())


@quick
@given(TEXTS, st.sampled_from(LEVELS), st.randoms())
def test_units_cover_any_text_once_and_rebuild_it(text, level, random):
    spans = split(text, level, [(0, len(text))])
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges) and all(a < b for a, b in spans)
    assert solid("".join(pieces(text, level))) == solid(text)
    cut = Cutter(text, spans)
    assert cut([True] * len(spans)) == text
    keep = [random.random() < 0.5 for _ in spans]
    assert solid(cut(keep)) == solid("".join(text[a:b] for (a, b), k in zip(spans, keep, strict=True) if k))


@quick
@given(TEXTS)
def test_token_units_show_each_character_once_and_keep_the_ids(text):
    assume(text)
    prompt = divide(text, "token", tokenizer())
    assert "".join(prompt.labels) == text
    assert list(kept(prompt)) == tokenizer()(text)["input_ids"]
    assert np.allclose(prompt.shares.sum(axis=0), 1)
    assert tokenizer().decode(kept(prompt, 0), skip_special_tokens=True) == text[prompt.spans[0][1] :]


@quick
@given(st.lists(st.text("abé,.'", min_size=1, max_size=4), min_size=1, max_size=8), st.randoms())
def test_deleting_words_is_joining_the_rest(words, random):
    absent = [unit for unit in range(len(words)) if random.random() < 0.5]
    expected = " ".join(word for unit, word in enumerate(words) if unit not in absent)
    assert kept(divide(" ".join(words)), *absent) == expected
    assert kept(divide(" ".join(words), words), *absent) == expected


def test_levels():
    text = "Dr. Lee left at 3.5 p.m. today, but the dog stayed. Why?\n\n東京へ行く。コーヒー!"
    assert pieces(text, "paragraph") == text.split("\n\n")
    assert pieces(text, "sentence")[1:] == ["Why?", "東京へ行く。", "コーヒー!"]
    assert pieces(text, "phrase")[:3] == ["Dr. Lee left", "at 3.5 p.m. today,", "but the dog stayed."]
    assert pieces("don't stop, 東京コーヒー 👩‍👩‍👧", "word") == [
        "don't",
        "stop,",
        "東",
        "京",
        "コーヒー",
        "👩‍👩‍👧",
    ]


def test_deletion_keeps_line_breaks_and_fixed_text():
    prompt = divide("One. Two.\nQ: is this it?", ["One.", "Two.", "is"])
    assert kept(prompt, 1) == "One.\nQ: is this it?"
    assert kept(prompt, 0, 2) == "Two.\nQ: this it?"
    assert kept(divide("a b\n\nc d"), 1, 2) == "a\n\nd"
    assert kept(divide("Say: a b", fixed=["Say:"]), 0, 1) == "Say:"
    assert kept(divide("a b c", replacement="_"), 0, 1) == "_ _ c"


def test_pieces_are_found_as_words_and_in_any_order():
    assert divide("This is it", ["is"]).spans == [(5, 7)]
    assert divide("a b a", ["a", "a"]).spans == [(0, 1), (4, 5)]
    assert divide("unkind un", ["un", "kind", " un"]).spans == [(0, 2), (2, 6), (6, 9)]
    backwards = divide("one two three", ["three", "one"])
    assert (backwards.labels, kept(backwards, 0)) == (["three", "one"], "one two")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" ", {}, "nothing to explain"),
        ("a b", {"units": "words"}, "Did you mean 'word'"),
        ("a b", {"units": ["a", "c"]}, r"units\[1\], 'c'"),
        ("a b", {"units": ["a b", "b"]}, "overlaps"),
        ("a b", {"units": [""]}, "none empty"),
        ("a b", {"fixed": ["c"]}, "fixed part 'c'"),
        ("a b", {"units": "token"}, "no tokens"),
        ("a \ud83e", {}, "half a character"),
        (["a", "b"], {}, "explain_all"),
        ([{"role": "user"}], {}, "Message 0"),
        (None, {}, "must be a string"),
    ],
)
def test_bad_text_is_refused(text, options, message):
    with pytest.raises(MechxError, match=message):
        divide(text, **options)


@pytest.mark.parametrize("name", ["gpt2", SENTIMENT, "google/flan-t5-small"])
@pytest.mark.parametrize("text", ["I love 🦜 and 東京", "Wait , is it here ? Unbelievably"])
@pytest.mark.parametrize("units", ["token", "word"])
def test_real_tokenizers_round_trip(name, text, units):
    words = pretrained(name).tokenizer
    prompt = divide(text, units, words)
    assert solid("".join(prompt.labels)) == solid(text)
    assert list(kept(prompt)) == words(text)["input_ids"]
    assert (prompt.shares.sum(axis=1) > 0).all()


@pytest.mark.parametrize("units", ["token", "word", "message"])
@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_chat_template_is_never_deleted(units, roles):
    words = pretrained(CHAT).tokenizer
    messages = [{"role": role, "content": f"The {role} spoke."} for role in roles]
    rendered = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    empty = [{"role": role, "content": ""} for role in roles]
    for form in (messages, rendered):
        prompt = divide(form, units, words)
        assert solid("".join(prompt.labels)) == solid("".join(m["content"] for m in messages))
        for absent, expected in (((), messages), (range(len(prompt)), empty)):
            ids = words.apply_chat_template(expected, add_generation_prompt=True)["input_ids"]
            assert list(kept(prompt, *absent)) == ids

"""Records as token ids with the labels that their loss is taken on. Long texts become chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mechx.core.heads import class_number
from mechx.core.model import Model
from mechx.core.text import check_leading_space, token_names
from mechx.errors import MechxError, check_count
from mechx.training.corpus import Document, Record, text_of

CHUNK_TOKENS = 2048  # unless the model reads fewer
UNSCORED = -100
NO_LOSS = "No example in the corpus has a loss. A text needs at least two tokens."


@dataclass(frozen=True)
class Example:
    document: Document
    ids: np.ndarray
    # What each output should predict, or UNSCORED: the next token at each position of a causal model,
    # the class for a classifier, or the answer's tokens for an encoder-decoder.
    labels: np.ndarray
    answer_length: int = 0  # the decoder's positions, in an encoder-decoder

    def __len__(self) -> int:
        return len(self.ids) + self.answer_length

    @property
    def has_loss(self) -> bool:
        return bool(len(self.ids) and (self.labels != UNSCORED).any())


def chunk_limit(model: Model, chunk_tokens: int | None) -> int:
    if chunk_tokens is None:
        return min(model.context or CHUNK_TOKENS, CHUNK_TOKENS)
    check_count("chunk_tokens", chunk_tokens, least=8)
    model.check_length(chunk_tokens, "A chunk of chunk_tokens")
    return chunk_tokens


def examples_of(model: Model, documents: Iterable[Document], limit: int) -> Iterator[Example]:
    """Each document, or its chunks of at most `limit` tokens. A prompt and its answer are never parted."""
    for document in documents:
        if ".csv" in document.source.lower():  # where the separator may have taken an answer's space
            check_spacing(model, document)
        example = encode(model, document)
        is_text = "text" in document.record or ("input_ids" in document.record and model.kind == "causal")
        if len(example.ids) > limit and is_text:
            yield from examples_of(model, _chunks(model, document, limit), limit)
        else:
            check_fits(model, example)
            yield example


def check_spacing(model: Model, document: Document) -> None:
    record = document.record
    if model.kind == "causal" and isinstance(record.get("prompt"), str) and not record.get("joined"):
        way_out = "give this example the field joined, set to true"
        check_leading_space(model, record["prompt"], record["answer"], document.source, way_out)


def check_fits(model: Model, example: Example) -> None:
    model.check_length(max(len(example.ids), example.answer_length, 1), example.document.source)


def encode(model: Model, document: Document) -> Example:
    record, where = document.record, document.source
    if "input_ids" in record:
        ids, labels = _given_ids(model, record, where)
    elif model.kind == "classifier":
        if "text" not in record:
            raise MechxError(f"{where}: {model.name} is a classifier, so it needs a text and a label.")
        ids, labels = model.encode(record["text"]), [_class(model, record.get("label"), where)]
    elif model.kind == "seq2seq":
        if not isinstance(record.get("prompt"), str):
            raise MechxError(
                f"{where}: {model.name} is an encoder-decoder, so it needs a prompt and an answer."
            )
        ids = model.encode(record["prompt"])
        labels = model.tokenizer(text_target=record["answer"], verbose=False)["input_ids"]
        model.check_ids(labels, where)
    elif "text" in record:
        ids = model.encode(record["text"])
        labels = _next_tokens(ids)
    else:
        text, start, specials = _rendered(model, record, where)
        ids, ends = _tokenise(model, text, specials)
        model.check_ids(ids, where)
        labels = _next_tokens([t if end > start else UNSCORED for t, end in zip(ids, ends, strict=True)])
    answer_length = len(labels) if model.kind == "seq2seq" else 0
    return Example(document, np.array(ids, np.int32), np.array(labels, np.int32), answer_length)


def _class(model: Model, label: object, where: str) -> int:
    if label is None:
        raise MechxError(
            f"{where} has no label, and a classifier's loss needs one: {{'text': …, 'label': …}}."
        )
    return class_number(model.hf, label, where)


def label_of(model: Model, record: Record) -> str:
    """How a result names an example."""
    if model.kind == "seq2seq" and "answer" in record:
        return f"{record['prompt']} → {record['answer']}"
    text = text_of(record)
    if text is None:
        text = model.tokenizer.decode(_attended(record, "input_ids"), clean_up_tokenization_spaces=False)
    return text


def token_texts(model: Model, example: Example) -> list[str]:
    """One piece of the text for each token."""
    record = example.document.record
    if model.kind == "seq2seq":  # a decoder position is shown as the token that it predicts
        prompt = _pieces(model, example.ids, record.get("prompt"))
        return prompt + _pieces(model, example.labels[example.labels != UNSCORED], record.get("answer"))
    if "text" in record or "input_ids" in record:
        return _pieces(model, example.ids, record.get("text"))
    text, _, specials = _rendered(model, record, example.document.source)
    return _pieces(model, example.ids, text, specials)


def _pieces(model: Model, ids: np.ndarray, text: str | None, specials: bool = True) -> list[str]:
    """Pieces of the text as it was written, if it is known: decoding may lose its case and spacing."""
    again, ends = ([], []) if text is None else _tokenise(model, text, specials)
    if text is None or again != ids.tolist():
        return token_names(model, ids.tolist())
    cuts = np.maximum.accumulate([0, *ends])
    cuts[1:][cuts[1:] == cuts[-1]] = len(text)
    return [text[start:end] for start, end in pairwise(cuts)]


def _tokenise(model: Model, text: str, specials: bool = True) -> tuple[list[int], list[int]]:
    """The ids, and the character at which each token ends; 0 for those that the tokenizer adds."""
    if not model.tokenizer.is_fast:
        raise MechxError(f"{type(model.tokenizer).__name__} gives no character offsets. Pass input_ids.")
    found = model.tokenizer(text, add_special_tokens=specials, return_offsets_mapping=True, verbose=False)
    return found["input_ids"], [end for _, end in found["offset_mapping"]]


def _next_tokens(ids: Sequence[int]) -> list[int]:
    return [*ids[1:], UNSCORED][: len(ids)]


def _rendered(model: Model, record: Record, where: str) -> tuple[str, int, bool]:
    """The whole text, where its answer starts, and whether the tokenizer should add its special tokens."""
    if isinstance(record.get("prompt"), str):
        return record["prompt"] + record["answer"], len(record["prompt"]), True
    turns = record["prompt"] if "prompt" in record else record["messages"][:-1]
    if "messages" in record and (not turns or record["messages"][-1]["role"] != "assistant"):
        raise MechxError(f"{where}: a chat must end with the assistant's answer, which is what is scored.")
    prompt = _chat(model, turns, where, add_generation_prompt=True)
    text = prompt + record["answer"] if "prompt" in record else _chat(model, record["messages"], where)
    if not text.startswith(prompt):
        raise MechxError(f"{where}: the chat template rewrites earlier turns. Pass a prompt and an answer.")
    return text, len(prompt), False


def _chat(model: Model, turns: list[dict[str, str]], where: str, **options: bool) -> str:
    from jinja2 import TemplateError

    try:
        return model.tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except (ValueError, TemplateError) as error:
        raise MechxError(f"{where}: {model.name} cannot render this chat: {error}") from error


def _attended(record: Mapping[str, Any], name: str) -> list[int]:
    """A field of a tokenised record, without its padding."""
    mask = record.get("attention_mask") or [1] * len(record[name])
    return [value for value, kept in zip(record[name], mask, strict=True) if kept]


def _given_ids(model: Model, record: Record, where: str) -> tuple[list[int], list[int]]:
    for name in ("attention_mask", "labels") if model.kind == "causal" else ("attention_mask",):
        if name in record and np.shape(record[name]) != np.shape(record["input_ids"]):
            raise MechxError(f"{where}: {name} and input_ids differ in length.")
    ids = _attended(record, "input_ids")
    if model.kind == "classifier":
        labels = [_class(model, record.get("label", record.get("labels")), where)]
    elif model.kind == "causal":
        labels = _next_tokens(_attended(record, "labels") if "labels" in record else ids)
    elif isinstance(record.get("labels"), list):
        labels = [label for label in record["labels"] if label != UNSCORED]
    else:
        raise MechxError(f"{where}: an encoder-decoder needs labels, the ids of the answer.")
    model.check_ids([*ids, *(t for t in labels if t != UNSCORED)], where)
    return ids, labels


def _chunks(model: Model, document: Document, limit: int) -> Iterator[Document]:
    """Consecutive pieces that together hold all of the document."""
    record, offset = document.record, (document.span or (0,))[0]
    if "text" in record:
        fields, cuts = ["text"], _cuts(model, record["text"], limit)
    else:
        fields = [name for name in ("input_ids", "attention_mask", "labels") if name in record]
        cuts = [*range(0, len(record["input_ids"]), limit), len(record["input_ids"])]
    if len(cuts) < 3:
        raise MechxError(
            f"{document.source} cannot be cut into chunks of {limit} tokens. Raise chunk_tokens."
        )
    for start, end in pairwise(cuts):
        piece = {**record, **{name: record[name][start:end] for name in fields}}
        yield replace(document, record=piece, span=(offset + start, offset + end))


def _cuts(model: Model, text: str, limit: int) -> list[int]:
    """Where to cut: before a space if one is near the limit, and never inside a character."""
    _, ends = _tokenise(model, text, specials=False)
    room = max(1, limit - model.tokenizer.num_special_tokens_to_add())
    cuts, taken = [0], 0
    while len(ends) - taken > room:
        near = range(taken + room, taken + room // 2, -1)
        between_words = (n for n in near if text[ends[n - 1] : ends[n - 1] + 1].isspace())
        between_characters = (n for n in near if ends[n] > ends[n - 1])
        taken = next(between_words, None) or next(between_characters, taken + room)
        if cuts[-1] < ends[taken - 1] < len(text):
            cuts.append(ends[taken - 1])
    return [*cuts, len(text)]

"""What is being explained: a text, an answer to a prompt, an answer against a foil, or a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mechx.core.heads import class_label
from mechx.core.model import Model, check_model
from mechx.errors import MechxError, unknown
from mechx.training.corpus import FIELDS, Document, Record, as_record
from mechx.training.examples import Example, check_fits, check_spacing, encode, label_of
from mechx.training.gradients import Engine
from mechx.training.losses import check_has_loss, forward
from mechx.training.matrices import Gradient, combine

Queries = str | dict[str, Any] | Sequence[str | dict[str, Any]]
Target = str | int | None
SIGNS = (1.0, -1.0)  # of the answer's loss and the foil's


@dataclass(frozen=True)
class Query:
    record: Record
    label: str
    examples: list[Example]  # the answer, then the foil if there is one

    def __len__(self) -> int:
        return sum(map(len, self.examples))

    def gradient(self, engine: Engine) -> list[Gradient]:
        layers = zip(*map(engine.one, self.examples), strict=True)
        return [combine(terms, SIGNS[: len(terms)]) for terms in layers]


def read_queries(model: Model, given: Queries, target: Target, foil: Target) -> tuple[list[Query], bool]:
    """The queries, and whether they came as a list."""
    check_model(model)
    check_has_loss(model)
    if isinstance(given, Sequence) and given and all(isinstance(t, Mapping) and "role" in t for t in given):
        given = {"messages": list(given)}
    many = isinstance(given, Sequence | np.ndarray) and not isinstance(given, str | bytes)
    items = list(given) if many else [given]
    if not items:
        raise MechxError("The list of queries is empty.")
    names = [f"Query {number}" if many else "The query" for number in range(len(items))]
    records = [_record(model, item, target, foil, name) for item, name in zip(items, names, strict=True)]
    return [_query(model, record, name) for record, name in zip(records, names, strict=True)], many


def _record(model: Model, item: object, target: Target, foil: Target, where: str) -> Record:
    fields = dict(item) if isinstance(item, Mapping) else as_record(item, where)
    for field in fields:
        if field not in FIELDS:
            raise unknown("field of a query", field, FIELDS)
    if target is not None:
        if fields.keys() & {"answer", "completion", "label", "input_ids"}:
            raise MechxError(f"{where} already says what to score. Leave out target.")
        if model.kind == "classifier":
            fields["label"] = target
        else:
            prompt = fields.pop("text", None) or fields.pop("messages", None) or fields.get("prompt")
            fields |= {"prompt": prompt, "answer": target}
    if foil is not None:
        fields["foil"] = foil
    record = as_record(fields, where)
    if "foil" in fields and not ("foil" in record and (model.kind == "classifier" or "answer" in record)):
        raise MechxError(f"{where} has a foil and no answer to compare it with. Give a prompt and a target.")
    if "label" in record and model.kind != "classifier":
        raise MechxError(
            f"{where} has a label, and {model.name} is no classifier. Give a prompt and an answer."
        )
    return record


def _query(model: Model, record: Record, where: str) -> Query:
    role = "label" if model.kind == "classifier" else "answer"
    if role == "label" and not record.keys() & {"label", "labels"}:
        record = {**record, "label": _predicted(model, Document(record, where))}
    versions = [record, {**record, role: record["foil"]}] if "foil" in record else [record]
    examples = [encode(model, Document(version, where)) for version in versions]
    for example in examples:
        check_spacing(model, example.document)
        check_fits(model, example)
        if not example.has_loss:
            raise MechxError(
                f"{where} has no token to predict. Give two tokens or more, or a prompt and a target."
            )
    if len(examples) > 1 and np.array_equal(examples[0].labels, examples[1].labels):
        raise MechxError(f"{where}: the foil is the same as the {role}.")
    label = label_of(model, record)
    if role == "label":
        label += f" → {model.hf.config.id2label[int(examples[0].labels[0])]}"
    return Query(record, f"{label} (not {record['foil']!r})" if "foil" in record else label, examples)


def _predicted(model: Model, document: Document) -> str | int:
    example = encode(model, replace(document, record={**document.record, "label": class_label(model.hf, 0)}))
    model.check_length(len(example.ids), document.source)
    with model.session():
        return class_label(model.hf, int(forward(model, [example]).logits.argmax()))

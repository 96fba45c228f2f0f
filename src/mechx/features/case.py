"""The masked-text engine: one prompt, what is explained about it, and its value with any units absent."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from mechx import files
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.core.text import token_names
from mechx.errors import MechxError, check_count
from mechx.features.forward import Query
from mechx.features.generation import generate
from mechx.features.prefixes import log_probs
from mechx.features.prompt import Prompt, Text, Units
from mechx.features.scalarizers import Scalarizer, check_scalarizer, similarity
from mechx.features.steps import Request, Runner, Steps
from mechx.features.targets import Answer, Target, choose_target, find_blanks, name_of, room
from mechx.progress import progress_bar

Explained = Model | Callable[[Any], str | float]  # a function gets the text, or the messages

MOST_MASK_CELLS = 2**28  # masks × units
MOST_MASKS = 2**20
CHARACTERS_AT_ONCE = 2_000_000  # masked texts are written and run this much at a time


@dataclass
class Case:
    """A prompt whose value is the log-probability of a target."""

    runner: Runner
    prompt: Prompt
    target: Target
    by_token: bool = False
    calls: int = field(default=0, kw_only=True)

    @property
    def model(self) -> Any:
        return self.runner.model

    @property
    def model_name(self) -> str:
        return self.model.name if isinstance(self.model, Model) else files.plain(self.model)

    def values(self, masks: np.ndarray) -> Steps[np.ndarray]:
        """[mask, column]: the value with only each mask's units present. Repeats are run once."""
        distinct, inverse = np.unique(masks, axis=0, return_inverse=True)
        self.calls += len(distinct)
        parts, size = [], max(1, CHARACTERS_AT_ONCE // len(self.prompt.text))
        for start in range(0, len(distinct), size):
            parts.append((yield from self._evaluate(distinct[start : start + size])))
        return np.concatenate(parts)[inverse.ravel()]

    def _evaluate(self, masks: np.ndarray) -> Steps[np.ndarray]:
        queries = [
            self.queries(ids, keep) for ids, keep in zip(self.prompt.inputs(masks), masks, strict=True)
        ]
        reads = yield Request(log_probs, self.runner, [query for group in queries for query in group])
        return np.concatenate(reads).reshape(len(masks), -1) @ self.target.weights(self.by_token)

    def queries(self, ids: tuple[int, ...], keep: np.ndarray | None = None) -> list[Query]:
        return self.target.queries(self.model, ids, find_blanks(self.model, self.prompt, ids, keep))

    def settle(self, picks: tuple[int, ...]) -> None:
        """Take the answer from what the first query picked, since it may have been left to the model."""
        self.target = replace(self.target, answer=picks[: len(self.target.answer)])

    def places(self, query: Query) -> np.ndarray:
        """The position in `query` of each of the prompt's tokens."""
        places = np.arange(len(self.prompt.ids))
        if self.model.kind == "masked":
            places[places > query.positions[0]] += len(query.ids) - len(places)
        return places

    def scores(self, values: np.ndarray, errors: np.ndarray | None = None, **findings: Any) -> Scores:
        """The result for [unit, column] `values`, with all that views and checks need later."""
        prompt, column = self.prompt, slice(None) if self.by_token else 0
        kept = {f.name: getattr(prompt, f.name) for f in fields(prompt) if f.name != "tokenizer"}
        shown = {"text": kept.pop("text"), "spans": [list(span) for span in kept.pop("spans")]}
        kept["level"] = "token" if prompt.level == "token" else "piece"  # the spans say the rest
        about, replay = self._describe()
        return Scores(
            values[:, column],
            prompt.labels,
            method="",
            model=self.model_name,
            axes=[self._columns()] if self.by_token else [],
            errors=None if errors is None else errors[:, column],
            view="text",
            info={**about, **findings, **shown, "calls": self.calls, "replay": {"prompt": kept, **replay}},
        )

    def _columns(self) -> list[str]:
        answer = self.target.answer
        return [name_of(self.model, answer)] if len(answer) == 1 else token_names(self.model, answer)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        about = {
            "target": name_of(self.model, self.target.answer),
            "foil": name_of(self.model, self.target.foil) or None,
            "token_ids": list(self.prompt.ids),
            "tokens": token_names(self.model, self.prompt.ids),
        }
        return about, {"target": {key: list(ids) for key, ids in asdict(self.target).items()}}


@dataclass
class TextCase(Case):
    """A prompt whose value comes from the text of a new answer, or straight from a function's number."""

    scalarizer: Scalarizer = "cosine"
    max_new_tokens: int = 32
    references: list[str] = field(default_factory=list)  # the target, then any foil
    replies: dict[str, Any] = field(default_factory=dict)

    def answers(self, masks: np.ndarray) -> Steps[list[Any]]:
        inputs = self.prompt.inputs(masks)
        keys = [json.dumps(given) for given in inputs]
        new = {key: given for key, given in zip(keys, inputs, strict=True) if key not in self.replies}
        if new and isinstance(self.model, Model):
            for ids in new.values():
                self.model.check_length(len(ids), "The text")
            jobs = [(ids, room(self.model, ids, self.max_new_tokens)) for ids in new.values()]
            answers = yield Request(generate, self.runner, jobs)
            texts = self.model.tokenizer.batch_decode(list(map(list, answers)), skip_special_tokens=True)
            self.replies |= zip(new, texts, strict=True)
        elif new:
            self.replies |= zip(new, (yield Request(_call, self.runner, list(new.values()))), strict=True)
        return [self.replies[key] for key in keys]

    def _evaluate(self, masks: np.ndarray) -> Steps[np.ndarray]:
        answers = yield from self.answers(masks)
        if any(isinstance(answer, str) != bool(self.references) for answer in answers):
            raise MechxError(
                "The function must return always text or always a number; a number takes no target or foil."
            )
        if not self.references:
            return np.array(answers, dtype=float)[:, None]
        pairs = [(answer, reference) for answer in answers for reference in self.references]
        device = str(self.model.device) if isinstance(self.model, Model) else None
        alike = similarity(self.scalarizer, pairs, device).reshape(len(answers), -1)
        return alike[:, :1] - alike[:, 1:].sum(axis=1, keepdims=True)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        target, foil = islice([*self.references, None, None], 2)
        scalarizer = None if callable(self.scalarizer) else self.scalarizer
        replay = {"references": self.references, "scalarizer": scalarizer, "most": self.max_new_tokens}
        return {"target": target, "foil": foil}, replay


def _call(runner: Runner, inputs: list[Any]) -> list[Any]:
    replies = []
    with progress_bar("calling the function", len(inputs), runner.progress) as advance:
        for given in inputs:
            replies.append(runner.model(given))
            if not isinstance(replies[-1], str | Real | np.bool_):
                raise MechxError(f"The function must return a string or a number; got {replies[-1]!r:.80}.")
            if not isinstance(replies[-1], str) and not math.isfinite(replies[-1]):
                raise MechxError(
                    f"The function must return a finite number; got {replies[-1]} for {given!r:.80}."
                )
            advance()
    return replies


def open_case(
    runner: Runner,
    text: Text,
    target: Answer | None,
    foil: Answer | None,
    units: Units,
    fixed: Sequence[str],
    by_token: bool,
    max_new_tokens: int,
    replacement: str | None = None,
    scalarizer: Scalarizer | None = "log_prob",
    one_pass: bool = False,
) -> Steps[Case]:
    """Check what the user gave, divide the prompt and settle the target."""
    model = runner.model
    prompt = Prompt.divide(_tokenizer(model), text, units, fixed, replacement)
    check_count("max_new_tokens", max_new_tokens)
    if runner.batch_size is not None:
        check_count("batch_size", runner.batch_size)
    if scalarizer is None:
        scalarizer = "log_prob" if isinstance(model, Model) else "cosine"
    check_scalarizer(scalarizer)
    if isinstance(model, Model):
        model.check_length(len(prompt.ids), "The text")
        model.check_ids([*prompt.ids, *prompt.replacement_ids], "The text")
        if not prompt.templated:
            model.check_open_ended()
        if scalarizer == "log_prob":
            chosen = yield from choose_target(runner, prompt, target, foil, max_new_tokens, one_pass)
            return Case(runner, prompt, chosen, by_token)
        if model.kind in ("classifier", "masked"):
            raise MechxError(f"{model.name} writes no text to compare. Leave the scalarizer out.")
    elif scalarizer == "log_prob":
        raise MechxError(
            "A function has no log-probabilities, gradients or attention. "
            "Explain it with occlusion, lime, shap or multilevel, and a scalarizer that compares text."
        )
    if by_token or not isinstance(target, str | None) or not isinstance(foil, str | None):
        raise MechxError("Answers compared as text have no tokens: give strings, and leave by_token out.")
    case = TextCase(runner, prompt, Target(()), scalarizer=scalarizer, max_new_tokens=max_new_tokens)
    if target is None:
        (target,) = yield from case.answers(np.ones((1, len(prompt)), dtype=bool))
    case.references = [answer for answer in (target, foil) if isinstance(answer, str)]
    return case


def reopen(runner: Runner, scores: Scores, scalarizer: Scalarizer | None = None) -> Case:
    """The case that `scores` explain, also after they were saved and loaded."""
    if not isinstance(scores, Scores) or "replay" not in scores.info:
        raise MechxError("This needs the scores of a text's units, such as mechx.shap returns.")
    model, tokenizer = runner.model, _tokenizer(runner.model)
    with files.parsing("The scores' record of their text"):
        replay, spans = scores.replay, [(start, end) for start, end in scores.spans]
        prompt = Prompt(tokenizer, scores.text, spans, **replay["prompt"])
        if "target" in replay:
            if tokenizer is None or list(prompt.ids) != scores.token_ids:
                raise MechxError(
                    f"These scores are of {scores.model}, which has other tokens. Use that model."
                )
            return Case(runner, prompt, Target(**{key: tuple(ids) for key, ids in replay["target"].items()}))
        if (scalarizer := scalarizer or replay["scalarizer"]) is None:
            raise MechxError("These scores came from your own scalarizer. Pass it again as scalarizer=.")
        check_scalarizer(scalarizer)
        if not isinstance(model, Model) and prompt.level == "token":
            raise MechxError(f"These scores are of the tokens of {scores.model}. Use that model.")
        return TextCase(runner, prompt, Target(()), False, scalarizer, replay["most"], replay["references"])


def _tokenizer(model: Any) -> Any:
    if isinstance(model, Model):
        return model.tokenizer
    if not callable(model) or hasattr(model, "named_modules"):
        raise MechxError(
            f"Expected a mechx.Model or a function; got {type(model).__name__}. Use mechx.Model(...)."
        )
    return None


def check_masks(count: int, units: int) -> None:
    """Refuse, before any is made, more masked texts than memory holds."""
    if count > MOST_MASKS or count * units > MOST_MASK_CELLS:
        most = min(MOST_MASKS, MOST_MASK_CELLS // units)
        raise MechxError(
            f"That takes {count:,} versions of a text of {units:,} units, and the most is {most:,}. "
            "Lower the budget, or use larger units or multilevel."
        )

"""A prompt divided into units: its text, its tokens, and both with some units absent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from mechx.errors import MechxError, check_choice
from mechx.features import chat
from mechx.features.units import LEVELS, Cutter, Span, locate, occurrences, split, trim, without

Text = str | Sequence[dict[str, str]]
Units = Literal["token", "word", "phrase", "sentence", "paragraph", "message"] | Sequence[str]
Ids = tuple[int, ...]


@dataclass
class Prompt:
    tokenizer: Any = field(repr=False)  # None when a function is explained
    text: str
    spans: list[Span]  # of the units; all other text is fixed
    level: str
    replacement: str | None = None
    templated: bool = False  # the text holds its own start token, so the tokenizer adds none
    messages: list[dict[str, str]] | None = None  # what a function is called with, if not a string

    @classmethod
    def divide(
        cls, tokenizer: Any, given: Text, units: Units, fixed: Sequence[str], replacement: str | None
    ) -> "Prompt":
        prompt, regions = cls._read(tokenizer, given)
        if not isinstance(replacement, str | None):
            raise MechxError(f"replacement must be a string, such as '[MASK]'; got {replacement!r}.")
        prompt.replacement = replacement or None
        for piece in _strings("fixed", [fixed] if isinstance(fixed, str) else fixed):
            if not (places := occurrences(prompt.text, piece, [(0, len(prompt.text))])):
                raise MechxError(f"The fixed part {piece[:60]!r} is not in the text. Copy it exactly.")
            regions = without(regions, places)
        if isinstance(units, str):
            check_choice("unit", units, ("token", *LEVELS))
            prompt.level = units
            prompt.spans = prompt._tokens(regions) if units == "token" else split(prompt.text, units, regions)
        else:
            prompt.spans = locate(prompt.text, _strings("units", units), regions)
        if not prompt.spans:
            raise MechxError("There is nothing to explain: the text is empty, or all of it is fixed.")
        return prompt

    @classmethod
    def _read(cls, tokenizer: Any, given: Text) -> tuple["Prompt", list[Span]]:
        """The undivided prompt, and the stretches of it that are the user's own words."""
        messages = None
        if isinstance(given, str):
            text, regions = given, [(0, len(given))]
        else:
            chat.check_messages(given)
            messages = [dict(message) for message in given]
            text, regions = chat.transcript(messages)
        if broken := re.search("[\ud800-\udfff]", text):
            raise MechxError(f"The text holds half a character, {broken[0]!a}. Decode it again as UTF-8.")
        if tokenizer is None:
            return cls(None, text, [], "piece", messages=messages), regions
        text = chat.render(tokenizer, messages) if messages else text
        held, templated = chat.template_spans(tokenizer, text, messages)
        for token in set(tokenizer.all_special_tokens) - {tokenizer.unk_token} | {tokenizer.eos_token}:
            held += [match.span() for match in re.finditer(re.escape(token), text)] if token else []
        return cls(tokenizer, text, [], "piece", templated=templated), without([(0, len(text))], held)

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def labels(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    @cached_property
    def ids(self) -> Ids:
        return self._encode([self.text])[0]

    @cached_property
    def offsets(self) -> list[Span]:
        """The characters of each token. Tokens that the tokenizer adds have none."""
        if self.tokenizer is None:
            raise MechxError("A function has no tokens. Use words, or a larger unit.")
        if not self.tokenizer.is_fast:
            raise MechxError("This tokenizer cannot place its tokens in the text. Load its fast version.")
        encoding = self.tokenizer(
            self.text, add_special_tokens=not self.templated, return_offsets_mapping=True, verbose=False
        )
        return [tuple(span) for span in encoding["offset_mapping"]]

    def _tokens(self, regions: list[Span]) -> list[Span]:
        """One span for each token, or for each group of tokens that share a character."""
        free = np.zeros(len(self.text), dtype=bool)
        for start, end in regions:
            free[start:end] = True
        spans: list[Span] = []
        for start, end in self.offsets:
            core = trim(self.text, (start, end))
            if start == end or not free[slice(*core) if core[0] < core[1] else slice(start, end)].all():
                continue
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
        return spans

    @cached_property
    def shares(self) -> Any:
        """A sparse [unit, token] matrix. A token that straddles units is shared by its characters."""
        from scipy.sparse import coo_array

        owner = np.full(len(self.text), -1)
        for unit, (start, end) in enumerate(self.spans):
            owner[start:end] = unit
        units, tokens, weights = [], [], []
        for token, span in enumerate(self.offsets):
            start, end = trim(self.text, span)
            owners = owner[start:end] if start < end else owner[span[0] : span[1]]
            owners = owners[owners >= 0].tolist()
            units += owners
            tokens += [token] * len(owners)
            weights += [1 / len(owners) for _ in owners]
        return coo_array((weights, (units, tokens)), shape=(len(self), len(self.offsets))).tocsr()

    def inputs(self, masks: np.ndarray) -> list[Any]:
        """For each row of `masks`, what the model or function is given when only its units are present."""
        if self.level == "token":
            return [self._drop_tokens(keep) for keep in masks]
        if self.messages:
            return [self._cut_messages(self.messages, keep) for keep in masks]
        texts = list(map(Cutter(self.text, self.spans, self.replacement), masks.tolist()))
        return texts if self.tokenizer is None else self._encode(texts)

    def _cut_messages(self, messages: list[dict[str, str]], keep: np.ndarray) -> list[dict[str, str]]:
        cut = []
        for message, (first, last) in zip(messages, chat.transcript(messages)[1], strict=True):
            inside = [unit for unit, (start, _) in enumerate(self.spans) if first <= start < last]
            spans = [(self.spans[unit][0] - first, self.spans[unit][1] - first) for unit in inside]
            content = Cutter(message["content"], spans, self.replacement)(keep[inside].tolist())
            cut.append({**message, "content": content})
        return cut

    def _drop_tokens(self, keep: np.ndarray) -> Ids:
        """Tokens are removed as they are, since their neighbours would be tokenised anew as text."""
        ids: list[Sequence[int]] = [(token,) for token in self.ids]
        tokens, starts = self.shares.indices, self.shares.indptr
        for unit in np.flatnonzero(~keep):
            for place, token in enumerate(tokens[starts[unit] : starts[unit + 1]]):
                ids[token] = () if place else self.replacement_ids
        return tuple(token for group in ids for token in group) or self._nothing()

    @cached_property
    def replacement_ids(self) -> list[int]:
        return self.tokenizer(self.replacement or "", add_special_tokens=False)["input_ids"]

    def _encode(self, texts: list[str]) -> list[Ids]:
        encoded = self.tokenizer(
            texts, add_special_tokens=not self.templated, return_attention_mask=False, verbose=False
        )
        return [tuple(ids) or self._nothing() for ids in encoded["input_ids"]]

    def _nothing(self) -> Ids:
        """A model cannot read no tokens at all, so the empty text is the token that starts a document."""
        for name in ("bos", "eos", "pad"):
            if (token := getattr(self.tokenizer, f"{name}_token_id")) is not None:
                return (token,)
        raise MechxError("This tokenizer has no token for an empty text. Pass fixed= or replacement=.")


def _strings(what: str, given: Any) -> list[str]:
    if not isinstance(given, Sequence) or not all(isinstance(piece, str) and piece for piece in given):
        raise MechxError(f"{what} must be a list of pieces of the text, none empty; got {given!r:.80}.")
    return list(given)

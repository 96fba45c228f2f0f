"""What is explained: a class, a masked word or an answer, against an optional foil."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from numbers import Integral

import numpy as np

from mechx.core.heads import class_number
from mechx.core.model import Model
from mechx.core.text import check_leading_space
from mechx.errors import MechxError
from mechx.features.forward import LIKELIEST, Query, predict
from mechx.features.generation import end_tokens, generate
from mechx.features.prompt import Ids, Prompt
from mechx.features.steps import Request, Runner, Steps

Answer = str | int | Sequence[int]  # a label or its number; text, or its token ids


@dataclass(frozen=True)
class Target:
    answer: Ids
    foil: Ids = ()
    lead: Ids = ()  # what an encoder-decoder's decoder reads before the answer

    def queries(self, model: Model, ids: Ids, blanks: Ids = ()) -> list[Query]:
        """What to run for one version of the prompt, whose mask tokens stand at `blanks`."""
        queries = [self._query(model, ids, blanks, picks) for picks in (self.answer, self.foil) if picks]
        for query in queries:
            model.check_length(max(len(query.ids), len(query.decoder)), "The text with its answer")
        first, last = queries[0], queries[-1]
        if self.foil and (first.ids, first.decoder) == (last.ids, last.decoder):
            return [
                first._replace(positions=first.positions + last.positions, picks=first.picks + last.picks)
            ]
        return queries

    def _query(self, model: Model, ids: Ids, blanks: Ids, picks: Ids) -> Query:
        if model.kind == "classifier":
            return Query(ids, (0,), picks)
        if model.kind == "masked":
            if len(blanks) == 1:  # a word of several tokens gets as many masks
                ids = ids[: blanks[0]] + (ids[blanks[0]],) * len(picks) + ids[blanks[0] + 1 :]
                blanks = tuple(range(blanks[0], blanks[0] + len(picks)))
            return Query(ids, blanks, picks)
        before = ids if model.kind == "causal" else self.lead
        read = before + picks[:-1]
        positions = tuple(range(len(before) - 1, len(read)))
        return Query(read, positions, picks) if model.kind == "causal" else Query(ids, positions, picks, read)

    def weights(self, by_token: bool) -> np.ndarray:
        """[read, column]: turns the reads of `queries` into one value, or one for each answer token."""
        count = len(self.answer)
        weights = np.vstack([np.eye(count), np.full((len(self.foil), count), -1 / max(1, len(self.foil)))])
        return weights if by_token else weights.mean(axis=1, keepdims=True)


def name_of(model: Model, ids: Sequence[int]) -> str:
    if model.kind == "classifier":
        return "".join(str(model.hf.config.id2label[label]) for label in ids)
    return model.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def find_blanks(model: Model, prompt: Prompt, ids: Ids, keep: np.ndarray | None = None) -> Ids:
    """Where the user's mask tokens are, not counting any that stand in for absent units."""
    if model.kind != "masked":
        return ()
    mask, mask_id = model.tokenizer.mask_token, model.tokenizer.mask_token_id
    places = [place for place, token in enumerate(ids) if token == mask_id]
    if not places:
        raise MechxError(f"{model.name} fills in a masked word. Put {mask} in the text where the word goes.")
    if keep is None or not (each := (prompt.replacement or "").count(mask)):
        return tuple(places)
    absent = np.array([start for start, _ in prompt.spans])[~keep]
    starts = [start for (start, _), token in zip(prompt.offsets, prompt.ids, strict=True) if token == mask_id]
    return tuple(places[number + each * int((absent < start).sum())] for number, start in enumerate(starts))


def choose_target(
    runner: Runner,
    prompt: Prompt,
    target: Answer | None,
    foil: Answer | None,
    max_new_tokens: int,
    one_pass: bool = False,
) -> Steps[Target]:
    """The user's target as ids; without one, the model's own prediction or greedy answer.

    For a method of `one_pass` over the whole text, a prediction is left for that pass to settle.
    """
    model = runner.model
    blanks = find_blanks(model, prompt, prompt.ids)
    rival = () if foil is None else _parse(model, prompt, foil, "foil", len(blanks))
    lead = _lead(model)
    if target is not None:
        answer = _parse(model, prompt, target, "target", len(blanks))
    elif model.kind in ("classifier", "masked"):
        answer = (LIKELIEST,) * max(1, len(blanks))
        if rival or not one_pass:
            (answer,) = yield Request(predict, runner, [Query(prompt.ids, blanks or (0,), answer)])
    else:
        (answer,) = yield Request(generate, runner, [(prompt.ids, room(model, prompt.ids, max_new_tokens))])
        if model.kind == "seq2seq":  # such as a forced start or language token
            forced = tuple(takewhile(model.tokenizer.all_special_ids.__contains__, answer[:-1]))
            lead, answer = lead[:1] + forced, answer[len(forced) :]
        if len(answer) > 1 and answer[-1] in end_tokens(model):
            answer = answer[:-1]
    if answer == rival:
        whose = "the model's own answer" if target is None else "the target"
        raise MechxError(f"The foil, {name_of(model, rival)!r}, is {whose}. Name a different target or foil.")
    return Target(answer, rival, lead)


def room(model: Model, ids: Ids, wanted: int) -> int:
    """How many of the wanted tokens fit in the context."""
    if model.context is None:
        return wanted
    return max(1, min(wanted, model.context - (len(ids) - 1 if model.kind == "causal" else 0)))


def _lead(model: Model) -> Ids:
    if model.kind != "seq2seq":
        return ()
    start = model.hf.generation_config.decoder_start_token_id
    sample = model.tokenizer(text_target="a")["input_ids"]
    opening = takewhile(model.tokenizer.all_special_ids.__contains__, sample)
    return (model.hf.generation_config.bos_token_id if start is None else start, *opening)


def _parse(model: Model, prompt: Prompt, given: Answer, what: str, blanks: int) -> Ids:
    if model.kind == "classifier":
        return (class_number(model.hf, given),)
    if isinstance(given, str):
        ids = _tokenise(model, prompt, given, what)
    elif isinstance(given, Sequence) and all(_is_below(token, model.config.vocab_size) for token in given):
        ids = tuple(map(int, given))
    else:
        raise MechxError(f"The {what} must be text, or a list of this model's token ids; got {given!r:.60}.")
    if not ids:
        raise MechxError(
            f"The {what} {given!r} has no tokens. Leave it out to explain the model's own answer."
        )
    if blanks > 1 and len(ids) != blanks:
        raise MechxError(f"The text has {blanks} masks, and the {what} is {model.tokens(ids)}. Use one mask.")
    return ids


def _is_below(number: object, limit: int) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and 0 <= int(number) < limit


def _tokenise(model: Model, prompt: Prompt, answer: str, what: str) -> Ids:
    def encode(text: str) -> Ids:
        return tuple(model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    if model.kind == "causal":
        before, joined = encode(prompt.text), encode(prompt.text + answer)
        in_step = joined[: len(before)] == before
        ids = joined[len(before) :] if in_step else encode(answer)
        check_leading_space(model, prompt.text, answer, f"The {what}", f"pass its token ids, {list(ids)}")
        if prompt.text[-1] == " " and not in_step:
            raise MechxError(
                f"The prompt ends with a space, which this tokenizer makes part of the next word. "
                f"Remove it, and write the {what} as {' ' + answer.lstrip()!r}."
            )
    elif model.kind == "masked":
        ids = encode(" " * (f" {model.tokenizer.mask_token}" in prompt.text) + answer.strip())
    else:
        ids = tuple(model.tokenizer(text_target=answer, add_special_tokens=False)["input_ids"])
    if model.tokenizer.unk_token_id in ids and model.tokenizer.unk_token not in answer:
        raise MechxError(f"The {what} {answer!r} has characters that {model.name} has no token for.")
    model.check_ids(ids, f"The {what}")
    return ids

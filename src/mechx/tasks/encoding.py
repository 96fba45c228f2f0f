"""A task in one model's tokens, checked so that nothing is scored as what it is not."""

from dataclasses import dataclass
from itertools import chain

from mechx.core.heads import class_number
from mechx.core.model import Model
from mechx.core.text import check_leading_space
from mechx.errors import MechxError
from mechx.tasks.task import Pair, Task, check_is_task

Ids = tuple[int, ...]
AS_WRITTEN = "set joined=True on the task"
BLANKS = " \t\xa0"


@dataclass(frozen=True)
class Encoded:
    clean: Ids
    corrupt: Ids
    read: int  # the position whose output is the (first token of the) answer
    answer: tuple[Ids, ...]
    wrong: tuple[Ids, ...]


def encode_task(model: Model, task: Task) -> list[Encoded]:
    check_is_task(task)
    model.check_open_ended()
    return [_encode(model, pair, task.joined) for pair in task]


def _encode(model: Model, pair: Pair, joined: bool) -> Encoded:
    clean, corrupt = model.encode(pair.clean), model.encode(pair.corrupt)
    if not joined:
        _check_margins(model, pair)
    if len(clean) != len(corrupt):
        raise MechxError(
            f"{pair.where}: the prompts are uneven, and patching needs them token for token. "
            f"Clean has {len(clean)} tokens, {model.tokens(clean)}; "
            f"corrupt has {len(corrupt)}, {model.tokens(corrupt)}."
        )
    texts, read = [*pair.answer, *pair.wrong], len(clean) - 1
    ids: list[Ids]
    if model.kind == "classifier":
        read, ids = (
            read if model.causal else 0,
            [(class_number(model.hf, text, pair.where),) for text in texts],
        )
    elif model.kind == "masked":
        read = _mask_position(model, pair, clean, corrupt)
        ids = [(_masked_word(model, pair, text, clean, read),) for text in texts]
    else:
        ids = _continuations(model, pair, texts, joined)
        model.check_ids(chain(*ids), pair.where)
    model.check_length(len(clean) + max(map(len, ids), default=1) - 1, pair.where)
    answer, wrong = (
        tuple(dict.fromkeys(side)) for side in (ids[: len(pair.answer)], ids[len(pair.answer) :])
    )
    if set(answer) & set(wrong):
        raise MechxError(f"{pair.where}: the answer and the wrong answer are the same tokens.")
    return Encoded(tuple(clean), tuple(corrupt), read, answer, wrong)


def _check_margins(model: Model, pair: Pair) -> None:
    """A space after a comma in a file ends up in one prompt, and changes its first token."""
    texts = pair.clean, pair.corrupt
    margins = {
        (text.removesuffix(text.lstrip(BLANKS)), text.removeprefix(text.rstrip(BLANKS))) for text in texts
    }
    if len(margins) > 1 and any(model.encode(text) != model.encode(text.strip(BLANKS)) for text in texts):
        raise MechxError(
            f"{pair.where}: the prompts differ in the spaces at their start or end: {pair.clean!r} and "
            f"{pair.corrupt!r}. Remove those; or, if you mean them, {AS_WRITTEN}."
        )


def _check_spacing(model: Model, prompt: str, answer: str, where: str) -> None:
    check_leading_space(model, prompt, answer, where, AS_WRITTEN)
    before, word = prompt.rstrip(BLANKS), answer.strip(BLANKS)
    gap = prompt.removeprefix(before) + answer.removesuffix(answer.lstrip(BLANKS))
    if word and (answer[-1] in BLANKS or not (gap in ("", " ", "\t") or before.endswith("\n"))):
        raise MechxError(
            f"{where}: {answer!r} after {prompt[-20:]!r} has a stray space, which would count as a token. "
            f"Leave one plain space, at the answer's start; or, if you mean it, {AS_WRITTEN}."
        )


def _continuations(model: Model, pair: Pair, texts: list[str], joined: bool) -> list[Ids]:
    tokenizer, prompt = model.tokenizer, pair.clean
    in_context = [prompt, *(prompt + text for text in texts)]
    before, *wholes = tokenizer(in_context, add_special_tokens=False, verbose=False)["input_ids"]
    found = []
    for text, whole in zip(texts, wholes, strict=True):
        if not joined:
            _check_spacing(model, prompt, text, pair.where)
        ids = whole[len(before) :]
        if whole[: len(before)] != before:  # it merges with the prompt's last token
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            if prompt[-1] == " " or tokenizer.decode(before + ids) != tokenizer.decode(whole):
                raise MechxError(
                    f"{pair.where}: the prompt's last token changes when {text!r} follows it. End the prompt "
                    "with a whole word, and start the answer with the space."
                )
        if not ids:
            raise MechxError(f"{pair.where}: the answer {text!r} has no tokens.")
        found.append(tuple(ids))
    return found


def _mask_position(model: Model, pair: Pair, clean: list[int], corrupt: list[int]) -> int:
    mask = model.tokenizer.mask_token_id
    if clean.count(mask) != 1 or corrupt[clean.index(mask)] != mask:
        raise MechxError(
            f"{pair.where}: both prompts need one {model.tokenizer.mask_token}, at the same token."
        )
    return clean.index(mask)


def _masked_word(model: Model, pair: Pair, text: str, clean: list[int], read: int) -> int:
    mask = model.tokenizer.mask_token
    filled = model.encode(pair.clean.replace(mask, text.strip() if f" {mask}" in pair.clean else text))
    if filled[:read] + filled[read + 1 :] != clean[:read] + clean[read + 1 :]:
        raise MechxError(
            f"{pair.where}: {text!r} is not one token in the place of {mask}: {model.tokens(filled)}."
        )
    return filled[read]

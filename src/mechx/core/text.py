"""Where words meet, and which text belongs to which token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import regex

from mechx.errors import MechxError

if TYPE_CHECKING:
    from mechx.core.model import Model

# Scripts that are written without spaces. A saved TextIndex depends on this list.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = regex.compile(rf"[^\W{UNSPACED}]")
MOST_TOKENS_IN_A_CHARACTER = 8  # four bytes, and tokens that run on into the next one

_WORD = rf"(?![{UNSPACED}])[\p{{L}}\p{{N}}]\p{{M}}*"
_STARTS_WORD = regex.compile(_WORD)
_EXPECTS_SPACE = regex.compile(rf"(?:[.,:;?!=)\]]|{_WORD}(?:[.,?!]?[\"'”’])?)\Z")
_NUMBER_GOES_ON = regex.compile(r"\d[.,:]?\Z")


def check_leading_space(model: "Model", prompt: str, answer: str, where: str, way_out: str) -> None:
    """Refuse an answer that runs on from the prompt's last word or stop. A number may go on."""
    end = prompt[-20:]
    if not (_STARTS_WORD.match(answer) and _EXPECTS_SPACE.search(end)):
        return
    if answer[0].isdigit() and _NUMBER_GOES_ON.search(end):
        return
    if not prompt.endswith(tuple(model.tokenizer.get_added_vocab())):  # such as a chat's [/INST]
        shown = answer if len(answer) <= 40 else answer[:39] + "…"
        quoted = ", in double quotes" if ".csv" in where.lower() else ""  # or the separator takes the space
        raise MechxError(
            f"{where}: {shown!r} would be joined to {end!r} with no space. Write {' ' + shown!r}{quoted}; "
            f"or, if you mean it joined, {way_out}."
        )


def token_names(model: "Model", ids: Sequence[int]) -> list[str]:
    """What each token adds to the text. A character of several tokens goes to the last of them."""

    def decode(start: int, end: int) -> str:
        return model.tokenizer.decode(list(ids[start:end]), clean_up_tokenization_spaces=False)

    names, context, shown = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(context, end)
        if text.endswith("\ufffd") and end < len(ids) and end - shown < MOST_TOKENS_IN_A_CHARACTER:
            names.append("")
        else:
            names.append(text[len(decode(context, shown)) :])
            context, shown = shown, end
    return names

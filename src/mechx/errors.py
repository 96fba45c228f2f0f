"""The one error that users can cause, and the checks that raise it."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real


class MechxError(Exception):
    """Says what is wrong, where, and what to do."""


def unknown(what: str, given: object, known: Collection[str]) -> MechxError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    message = f"Unknown {what} {given!r}."
    if nearest := get_close_matches(str(given), list(known), n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if 0 < len(known) <= 24:
        message += f" Choose from: {', '.join(known)}."
    return MechxError(message)


def check_choice(what: str, given: object, known: Collection[str]) -> None:
    if not isinstance(given, str) or given not in known:
        raise unknown(what, given, known)


def check_count(what: str, given: object, least: int = 1, most: int | None = None) -> None:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise MechxError(f"{what} must be a whole number, {least} or more; got {given!r}.")
    if most is not None and int(given) > most:
        raise MechxError(f"{what} is {int(given):,}, and the most is {most:,}. Ask for fewer.")


def check_number(what: str, given: object) -> None:
    if isinstance(given, bool) or not isinstance(given, Real) or not math.isfinite(given):
        raise MechxError(f"{what} must be a finite number; got {given!r}.")

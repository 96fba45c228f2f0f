"""Does a chat model know which words its answer rested on?"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.features.case import Case, TextCase, open_case
from mechx.features.datasets import plain_word
from mechx.features.prompt import Text
from mechx.features.shapley import shapley_values
from mechx.features.steps import Runner, Steps, method
from mechx.features.targets import Answer, name_of
from mechx.features.units import split

QUESTION = "Which {words} words of my message mattered most for your answer? List only those words."
MOST_RANDOM_SETS = 10_000
QUOTED = re.compile(r'["“]([^"”\n]+)["”]|\*\*([^*\n]+)\*\*')


@method
def check_self_explanation(
    model: Model,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    fixed: Sequence[str] = (),
    words: int = 3,
    question: str = QUESTION,
    budget: int | None = None,
    random_sets: int = 16,
    seed: int = 0,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """Ask a chat model which words mattered, and see how far its answer's value falls without them.

    Beside that stand the falls for as many of SHAP's top words, and for random ones. A word is removed
    wherever it occurs. `.reply` is what the model said, `.removed` lists the words of each kind, and
    `.answers` holds what it answers without them. A string is taken as one user message.
    """
    check_count("words", words)
    check_count("random_sets", random_sets, least=2, most=MOST_RANDOM_SETS)
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(runner, messages, target, foil, "word", fixed, False, max_new_tokens)
    follow_up = [
        *messages,
        {"role": "assistant", "content": name_of(model, case.target.answer)},
        {"role": "user", "content": question.replace("{words}", str(words))},
    ]
    asked = yield from open_case(runner, follow_up, None, None, "message", (), False, 16 + 8 * words)
    reply = name_of(model, asked.target.answer)

    vocabulary, of_unit = np.unique([plain_word(label) for label in case.prompt.labels], return_inverse=True)
    known = {word: number for number, word in enumerate(vocabulary.tolist()) if any(map(str.isalnum, word))}
    own = list(dict.fromkeys(known[word] for word in listed_words(reply) if word in known))[:words]
    if not own:
        raise MechxError(f"The model named no word of the text. It said {reply!r}. Try another question.")

    values = (yield from shapley_values(case.values, len(of_unit), budget, seed)).values[:, 0]
    candidates, random = np.array(list(known.values())), np.random.default_rng(seed)
    strongest = candidates[np.argsort(-np.bincount(of_unit, values)[candidates], kind="stable")[: len(own)]]
    sets: list[Any] = [
        [],
        own,
        strongest,
        *(random.choice(candidates, len(own), replace=False) for _ in range(random_sets)),
    ]
    masks = np.array([~np.isin(of_unit, removed) for removed in sets])
    whole, *rest = (yield from case.values(masks))[:, 0]
    falls = whole - np.array(rest)
    answers = yield from _answers(case, masks[1:3], max_new_tokens)
    return Scores(
        np.array([*falls[:2], falls[2:].mean()]),
        ["its own words", "SHAP's words", "random words"],
        method="",
        model=model.name,
        errors=np.array([0, 0, falls[2:].std(ddof=1) / np.sqrt(random_sets)]),
        info={
            "target": name_of(model, case.target.answer),
            "reply": reply,
            "removed": {"own": vocabulary[own].tolist(), "shap": vocabulary[strongest].tolist()},
            "answers": dict(zip(("own", "shap"), answers, strict=True)),
            "y_label": "fall in the answer's value without them",
        },
    )


def listed_words(reply: str) -> list[str]:
    """The words that a reply names: those in quotes or in bold, or else all after its opening remark."""
    listing = " ".join(map("".join, QUOTED.findall(reply))) or re.split(r":\s", reply, maxsplit=1)[-1]
    listing = re.sub(r"(?m)^\s*\d+[.)]\s|,(?!\d)", " ", listing)
    return [plain_word(listing[start:end]) for start, end in split(listing, "word", [(0, len(listing))])]


def _answers(case: Case, masks: np.ndarray, most: int) -> Steps[list[str]]:
    return TextCase(case.runner, case.prompt, case.target, max_new_tokens=most).answers(masks)

"""Which method is the most faithful on a data set, and how far the methods agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mechx.core.heads import class_label, class_number
from mechx.core.model import Model, check_model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_count
from mechx.features.checks import agreement, deletion_curve, insertion_curve, side_by_side
from mechx.features.datasets import METHODS, Example, Method, for_each, options_of, read_examples
from mechx.features.prompt import Prompt, Text, Units
from mechx.features.steps import Runner, Steps, steps_of
from mechx.features.targets import choose_target
from mechx.files import PathLike

USUAL: tuple[Method, ...] = (
    "shap", "lime", "occlusion", "integrated_gradients", "gradient_x_input", "saliency",
    "attention", "attention_rollout",
)  # fmt: skip
LEAST_BUDGET, POINTS, RANDOM_ORDERS = 128, 10, 4


def compare_methods(
    model: Model,
    data: PathLike | Sequence[Text],
    *,
    methods: Sequence[Method] = USUAL,
    units: Units = "word",
    calls_per_unit: int = 10,
    use_labels: bool = False,
    max_new_tokens: int = 32,
    seed: int = 0,
    progress: bool = True,
) -> Scores:
    """For each method, its mean deletion and insertion gain over random, and its agreement with the first.

    The target is the model's own answer, or with `use_labels` the row's label. A two-class classifier gets
    the other class as its foil. `calls_per_unit` sets the budget of shap and lime. `.most_faithful` has the
    highest sum of gains, `.lead` and `.lead_error` are its margin over the next, `.agreement` holds every
    pair's mean Spearman correlation of magnitudes, and `.accuracy` is how often a classifier gives the label.
    """
    if (
        isinstance(methods, str)
        or len(set(methods)) != len(methods)
        or len(methods) < 2
        or "multilevel" in methods
    ):
        raise MechxError(f"Compare two or more different methods, other than multilevel; got {methods!r}.")
    check_model(model)
    takes = {name: options_of(name) for name in methods}
    check_count("calls_per_unit", calls_per_unit, least=3)
    check_count("max_new_tokens", max_new_tokens)
    examples, right = read_examples(data, use_labels), []

    def job(example: Example) -> Steps[tuple[np.ndarray, np.ndarray]]:
        prompt = Prompt.divide(model.tokenizer, example.text, units, (), None)
        model.check_length(len(prompt.ids), "The text")
        model.check_ids(prompt.ids, "The text")
        target, foil, agrees = yield from _settle(model, prompt, example.label, use_labels, max_new_tokens)
        right.extend([] if agrees is None else [agrees])
        budget = max(LEAST_BUDGET, calls_per_unit * len(prompt))
        options = {"target": target, "foil": foil, "units": units, "budget": budget, "seed": seed}
        results = []
        for name in methods:
            chosen = {key: value for key, value in options.items() if key in takes[name]}
            results.append(
                (yield from steps_of(METHODS[name])(model, example.text, **chosen, progress=False))
            )
        together, gains = side_by_side(results), []
        for curve in (deletion_curve, insertion_curve):
            found = yield from steps_of(curve)(
                model, together, points=POINTS, random_orders=RANDOM_ORDERS, seed=seed, progress=False
            )
            gains.append(list(found.gains.values()))
        alike = (
            agreement(results, by="magnitude").values if len(prompt) > 1 else np.eye(len(methods)) * np.nan
        )
        return np.column_stack([*gains, alike[0]]), alike

    tables, pairs = map(np.array, zip(*for_each(examples, job, "comparing methods", progress), strict=True))
    if np.isfinite(pairs[:, 0, 0]).sum() < 2:
        raise MechxError("Comparing methods needs two texts or more, each of several units.")
    overall = tables[:, :, :2].sum(axis=2)
    best, runner_up = np.argsort(-overall.mean(axis=0), kind="stable")[:2]
    lead = overall[:, best] - overall[:, runner_up]
    return Scores(
        np.nanmean(tables, axis=0),
        list(methods),
        "compare_methods",
        model.name,
        {
            "units": units,
            "calls_per_unit": calls_per_unit,
            "use_labels": use_labels,
            "max_new_tokens": max_new_tokens,
        },
        seed,
        axes=[["deletion gain", "insertion gain", f"agreement with {methods[0]}"]],
        cell="{}: {}",
        errors=_standard_error(tables),
        info={
            "most_faithful": methods[best],
            "lead": float(lead.mean()),
            "lead_error": float(_standard_error(lead)),
            "agreement": np.nanmean(pairs, axis=0).tolist(),
            "y_label": "gain over a random order; Spearman correlation",
            "texts": len(examples),
            **({"accuracy": float(np.mean(right))} if right else {}),
        },
    )


def _settle(
    model: Model, prompt: Prompt, label: Any, use_label: bool, max_new_tokens: int
) -> Steps[tuple[Any, str | int | None, bool | None]]:
    """The target and foil that every method explains, and whether a classifier gives the label."""
    classifies = model.kind == "classifier"
    if classifies and label is not None:
        label = class_number(model.hf, label)
    elif use_label:
        return label, None, None
    own = (yield from choose_target(Runner(model), prompt, None, None, max_new_tokens)).answer
    if not classifies:
        return list(own), None, None
    target = label if use_label else own[0]
    return (
        class_label(model.hf, target),
        class_label(model.hf, 1 - target) if model.config.num_labels == 2 else None,
        None if label is None else label == own[0],
    )


def _standard_error(values: np.ndarray) -> np.ndarray:
    return np.nanstd(values, axis=0, ddof=1) / np.sqrt(np.isfinite(values).sum(axis=0))

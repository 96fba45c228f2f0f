"""SHAP, LIME and multilevel on functions whose right answers are known."""

from itertools import combinations, product

import numpy as np
import plain
import pytest
from tiny import tiny_model

import mechx
from mechx import MechxError
from mechx.features import shapley
from mechx.features.surrogate import Kernel


def words(count):
    return " ".join(f"w{unit}" for unit in range(count))


def present(text):
    return [int(word[1:]) for word in text.split()]


def additive(weights, calls=None):
    def function(text):
        if calls is not None:
            calls.append(text)
        return 2 + float(weights[present(text)].sum())

    return function


def saturating(count, seed):
    """A game with interactions of every order, and its exact Shapley values."""
    random = np.random.default_rng(seed)
    weights, pairs = random.laplace(size=count), np.triu(random.normal(size=(count, count)), 1) / 4

    def game(kept):
        return float(np.tanh((weights[list(kept)].sum() + pairs[np.ix_(kept, kept)].sum()) / 2))

    return lambda text: game(present(text)), plain.shapley(game, count)


def test_estimates_are_close_sum_to_the_effect_and_have_honest_errors():
    misses, relative = [], []
    for seed in range(8):
        function, exact = saturating(10, seed)
        scores = mechx.shap(function, words(10), budget=200, seed=seed)
        assert scores.values.sum() == pytest.approx(exact.sum(), abs=1e-9)
        assert scores.calls == 200 and not scores.exact
        misses += list((scores.values - exact) / scores.errors)
        relative.append(np.linalg.norm(scores.values - exact) / np.linalg.norm(exact))
    assert np.median(relative) < 0.05
    assert 0.5 < np.sqrt(np.mean(np.square(misses))) < 1.5


@pytest.mark.parametrize("count", [5, 6])
def test_the_kernels_closed_forms_equal_brute_force(count):
    kernel = Kernel.of(np.arange(count, dtype=float), roughness=2.0)
    rows = np.array(list(product([-1.0, 1.0], repeat=count)))
    number = {tuple(np.flatnonzero(row > 0)): place for place, row in enumerate(rows)}
    to_shapley = plain.shapley(lambda kept: np.eye(len(rows))[number[kept]], count)
    covariance = kernel(rows, rows) @ to_shapley.T
    assert kernel.with_shapley(rows) == pytest.approx(covariance)
    assert kernel.shapley_variance() == pytest.approx(np.diag(to_shapley @ covariance))


def test_pairs_beyond_the_surrogate_correct_it(monkeypatch):
    monkeypatch.setattr(shapley, "MOST_CHOSEN", 16)
    monkeypatch.setattr(shapley, "MOST_FITTED", 24)
    function, exact = saturating(10, 0)
    errors = [np.abs(mechx.shap(function, words(10), budget=b).values - exact).max() for b in (48, 500, 1022)]
    assert errors[0] > errors[1] > 5 * errors[2]


@pytest.mark.parametrize(
    ("count", "budget"), [(1, 2), (2, 4), (3, 8), (4, 10), (4, 15), (5, 31), (7, 16), (12, 4094), (90, 400)]
)
def test_an_additive_game_is_recovered_within_the_budget(count, budget):
    weights, calls = np.random.default_rng(count).normal(size=count), []
    scores = mechx.shap(additive(weights, calls), words(count), budget=budget)
    assert scores.values == pytest.approx(weights, abs=0.01)
    assert budget - 1 <= len(calls) == len(set(calls)) <= budget


def test_a_constant_game_and_seeds():
    assert not mechx.shap(lambda text: 1.0, words(12), budget=64).values.any()
    function = saturating(8, 0)[0]
    for explain in (mechx.shap, mechx.lime):
        a, b, c = (explain(function, words(8), budget=40, seed=seed) for seed in (1, 1, 2))
        assert (a.values == b.values).all() and (a.values != c.values).any() and c.seed == 2


def test_estimates_by_token_sum_to_each_tokens_effect():
    model, text = tiny_model(), "When Mary and John went to the store"
    exact, rough = (mechx.shap(model, text, target=" at all", by_token=True, budget=b) for b in (256, 128))
    assert rough.values.sum(axis=0) == pytest.approx(exact.values.sum(axis=0), abs=1e-5)
    assert np.mean(np.abs(rough.values - exact.values) < 3 * rough.errors) > 0.85


@pytest.mark.parametrize(
    ("explain", "count", "options", "message"),
    [
        (mechx.shap, 40, {"budget": 2**40}, "1,099,511,627,776 versions"),
        (mechx.shap, 40, {"budget": 20}, "Give 82 or more"),
        (mechx.shap, 3000, {}, "at most 2,048 units"),
        (mechx.shap, 4, {"seed": -1}, "seed"),
        (mechx.shap, 4, {"target": "a"}, "takes no target"),
        (mechx.shap, 4, {"by_token": True}, "no tokens"),
        (mechx.lime, 40, {"budget": 20, "regulariser": "none"}, "cannot settle"),
        (mechx.lime, 40, {"budget": 3, "keep": 0.9}, "No sample removes"),
        (mechx.lime, 4, {"keep": 1}, "probability"),
        (mechx.lime, 4, {"kernel": "gauss"}, "Unknown kernel"),
        (mechx.multilevel, 4, {"estimator": "shap"}, "lshap"),
        (mechx.saliency, 4, {}, "no log-probabilities"),
    ],
)
def test_refusals(explain, count, options, message):
    with pytest.raises(MechxError, match=message):
        explain(len, words(count), **options)


def test_lime_solves_its_weighted_ridge_problem():
    calls = []
    weights = np.random.default_rng(0).normal(size=30)

    def function(text):
        calls.append((np.isin(range(30), present(text)), np.tanh(weights[present(text)].sum())))
        return calls[-1][1]

    scores = mechx.lime(function, words(30), budget=100, keep=0.5, alpha=2.0, width=20)
    masks, values = map(np.array, zip(*calls, strict=True))
    cosines = masks.sum(axis=1) / np.sqrt(30 * masks.sum(axis=1))
    kernel = np.exp(-((100 * (1 - cosines)) ** 2) / (2 * 20**2))
    design = np.column_stack([masks, np.ones(100)])
    solved = np.linalg.solve(
        design.T * kernel @ design + np.diag([2.0] * 30 + [0]), design.T * kernel @ values
    )
    assert [*scores.values, scores.intercept] == pytest.approx(solved, abs=1e-6)
    assert scores.held_out_r2 < scores.r2 < 1


def test_lime_regularisers():
    weights = np.array([3.0, 0, 0, -2, 0, 0.001])
    free = mechx.lime(additive(weights), words(6), regulariser="none", kernel="uniform")
    assert free.values == pytest.approx(weights) and free.held_out_r2 == pytest.approx(1)
    sparse = mechx.lime(additive(weights), words(6), regulariser="lasso", keep=0.5)
    assert np.flatnonzero(sparse.values).tolist() == [0, 3]
    assert mechx.lime(additive(weights), "w0", regulariser="none").values == pytest.approx([3])


@pytest.mark.parametrize("estimator", ["clime", "lshap"])
def test_local_estimators_take_a_linear_number_of_calls(estimator):
    weights, calls = np.random.default_rng(0).normal(size=60), []
    scores = mechx.multilevel(additive(weights, calls), words(60), units="word", estimator=estimator)
    assert scores.values == pytest.approx(weights) and len(calls) <= 600 + 120 * (estimator == "lshap")
    assert min(len(call.split()) for call in calls) == {"clime": 58, "lshap": 57}[estimator]


def test_lshap_and_clime_follow_their_definitions():
    function = saturating(7, 3)[0]

    def less(*absent):
        return function(" ".join(f"w{unit}" for unit in range(7) if unit not in absent))

    by_size = [np.mean([less(*s) - less(*s, 3) for s in combinations([1, 2, 4, 5], k)]) for k in range(3)]
    lshap = mechx.multilevel(function, words(7), units="word", estimator="lshap")
    assert lshap.values[3] == pytest.approx(np.mean(by_size))
    removals = [absent for size in range(3) for absent in combinations(range(7), size)]
    design = np.array([[*(unit not in absent for unit in range(7)), 1] for absent in removals])
    weighted = design.T * [1 / (1, 7, 21)[len(absent)] for absent in removals]
    solved = np.linalg.solve(weighted @ design, weighted @ [less(*absent) for absent in removals])
    assert mechx.multilevel(function, words(7), units="word").values == pytest.approx(solved[:7])


@pytest.mark.parametrize("estimator", ["clime", "lshap"])
def test_multilevel_refines_only_what_matters(estimator):
    text = "It rained. We left.\n\nTom slept. The key is under the mat, but the door is open.\n\nThe end."
    scores = mechx.multilevel(lambda text: float("key" in text), text, estimator=estimator)
    assert scores.top(1) == [("key", pytest.approx(1))]
    assert scores.labels[:4] == ["It rained. We left.", "Tom slept.", "The", "key"]
    assert scores.levels[:3] == ["paragraph", "sentence", "word"] and scores.levels[-2] == "phrase"
    assert [len(round["labels"]) for round in scores.rounds] == [3, 4, 5]
    coarse = mechx.multilevel(lambda text: float("key" in text), text, down_to="sentence")
    assert coarse.top(1)[0][0].startswith("The key") and len(coarse) == 4

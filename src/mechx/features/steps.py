"""Lets a method be written for one text and still share its batches with other texts.

A method is a generator. It yields a `Request` whenever it needs the model, is sent the answers, and returns
its result. `together` advances many such generators at once and merges their requests.
"""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, ParamSpec, TypeVar

from mechx.core.scores import Scores
from mechx.errors import MechxError
from mechx.files import plain

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Runner:
    """What answers requests: a `Model` or a function, and how to run it."""

    model: Any
    batch_size: int | None = None
    progress: bool = False


class Request(NamedTuple):
    run: Callable[[Runner, list[Any]], Sequence[Any]]  # gives one answer for each item
    runner: Runner
    items: Sequence[Any]


Steps = Generator[Request, list[Any], T]


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which text an error is about."""
    try:
        yield
    except MechxError as error:
        if not name:
            raise
        raise MechxError(f"{name}: {error}") from error


def together(jobs: Sequence[Steps[T]], names: Sequence[str] = ()) -> list[T]:
    """The result of each job. They all use one model; `names` say which of them an error is about."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while answers:
        waiting: dict[Any, dict[int, Request]] = {}
        for job, answer in answers.items():
            with about(names[job] if names else ""):
                try:
                    request = jobs[job].send(answer)
                    waiting.setdefault(request.run, {})[job] = request
                except StopIteration as done:
                    results[job] = done.value
        answers = {}
        for run, requests in waiting.items():
            items = [item for request in requests.values() for item in request.items]
            replies = iter(run(next(iter(requests.values())).runner, items))
            answers |= {job: list(islice(replies, len(request.items))) for job, request in requests.items()}
    return [results[job] for job in range(len(jobs))]


def method(steps: Callable[P, Steps[Scores]]) -> Callable[P, Scores]:
    """The public function of a generator. Its result records the call; `steps_of` gives the generator."""
    signature = inspect.signature(steps).replace(return_annotation=Scores)

    def recorded(*args: P.args, **kwargs: P.kwargs) -> Steps[Scores]:
        scores = yield from steps(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        scores.method, scores.seed = steps.__name__, call.arguments.get("seed")
        scores.options = {
            name: plain(value) if callable(value) else value
            for name, value in call.kwargs.items()
            if name not in ("seed", "batch_size", "progress")
        }
        return scores

    @functools.wraps(steps)
    def public(*args: P.args, **kwargs: P.kwargs) -> Scores:
        return together([recorded(*args, **kwargs)])[0]

    public.__annotations__ = {**steps.__annotations__, "return": Scores}
    vars(public).update(__signature__=signature, steps=recorded)
    return public


def steps_of(public: Callable[..., Scores]) -> Callable[..., Steps[Scores]]:
    return vars(public)["steps"]

"""A model, a task and a metric, checked against each other: where patching and circuit methods start."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Literal

import torch

from mechx.core.heads import head_of
from mechx.core.hooks import borrowed
from mechx.core.model import Model, check_model
from mechx.core.network import Frame, Point, Trace
from mechx.tasks.batch import Batch, make_batches
from mechx.tasks.encoding import encode_task
from mechx.tasks.metrics import Measure, Metric, MetricLike
from mechx.tasks.task import Task


class Study:
    def __init__(self, model: Model, task: Task, *metrics: MetricLike, batch_size: int | None = None) -> None:
        check_model(model)
        self.model, self.task, self.batch_size = model, task, batch_size
        self.network = model.network()
        self.pairs = encode_task(model, task)
        self.metrics = [Metric.of(metric, task, head_of(model.hf)) for metric in metrics]
        self.metric = self.metrics[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        with borrowed(self.model.hf), torch.no_grad():
            yield

    def batches(self, streams: int, skip: bool = True, batch_size: int | None = None) -> Iterator[Batch]:
        """For a method that holds `streams` vectors of the stream's width for each token and layer."""
        held = 4 * streams * len(self.network.blocks) * self.model.config.hidden_size
        branches = any(metric.scores_answers for metric in self.metrics)
        size = self.batch_size if batch_size is None else batch_size
        return make_batches(
            self.model, self.pairs, branches=branches, skip=skip, bytes_per_token=held, batch_size=size
        )


class Runs:
    """A batch's corrupt and clean runs, each made when first used, with the values at the given points.

    The `lead` run covers all tokens, and holds the keys and values of the fixed ones. The other covers the
    moving tokens.
    """

    def __init__(
        self,
        study: Study,
        batch: Batch,
        corrupt: Iterable[Point],
        clean: Iterable[Point] = (),
        lead: Literal["corrupt", "clean"] = "corrupt",
    ) -> None:
        self.study, self.network, self.batch, self.lead = study, study.network, batch, lead
        self._corrupt_points, self._clean_points = list(corrupt), list(clean)
        self.skips = batch.layout.moving < batch.layout.total

    @cached_property
    def clean_frame(self) -> Frame:
        return self.network.frame(self.batch.clean, self.batch.layout)

    @cached_property
    def corrupt_frame(self) -> Frame:
        return self.network.frame(self.batch.corrupt, self.batch.layout)

    @cached_property
    def corrupt(self) -> Trace:
        return self._record(self.corrupt_frame, self._corrupt_points, self.lead == "corrupt")

    @cached_property
    def clean(self) -> Trace:
        return self._record(self.clean_frame, self._clean_points, self.lead == "clean")

    def _record(self, frame: Frame, points: list[Point], leads: bool) -> Trace:
        if leads:
            return self.network.record(frame, points + self.network.every("key", "value") * self.skips)
        return self.network.record(frame, points, earlier=self.prefix)

    @property
    def prefix(self) -> Trace:
        return (self.corrupt if self.lead == "corrupt" else self.clean) if self.skips else {}

    @cached_property
    def measures(self) -> list[Measure]:
        return [
            m.bind(self.network, self.batch, self.clean["final", 0] if m.is_kl else None)
            for m in self.study.metrics
        ]

    @property
    def measure(self) -> Measure:
        return self.measures[0]

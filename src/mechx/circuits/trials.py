"""Trying removals on a circuit that shrinks, over all of a task's pairs, in bounded memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mechx.circuits.ablation import Ablation
from mechx.circuits.engine import Engine, State, bytes_per_token, engine_streams, residents
from mechx.circuits.graph import Graph
from mechx.circuits.plan import READS, Plan, Stage, stages_of
from mechx.circuits.screening import Screen, is_worth_screening
from mechx.core.batching import MOST_VARIANTS, check_finite, variants_at_once
from mechx.tasks.batch import Batch
from mechx.tasks.metrics import Measure

WORTH_A_REBUILD = 24  # trials
RESCREEN_AFTER = 0.25  # nats of movement in KL
SLACK = 0.1  # an estimate within this share of the threshold, beyond its margin, is a close call


@dataclass
class Attempt:
    """Removals, each on top of the one before: of senders from the receivers' shared input, or of neurons."""

    stage: Stage
    receivers: Sequence[int]
    senders: Sequence[Sequence[int]] = ()
    neurons: Mapping[int, Tensor] = field(default_factory=dict)


class Bench:
    """One batch's part in the trials."""

    def __init__(self, trials: "Trials", batch: Batch, resident: bool) -> None:
        self.trials, self.batch, self.resident = trials, batch, resident
        self.clean: Tensor | None = None
        self.finals = torch.empty(0)  # the present circuit's final stream, then each variant's
        self.release()

    def release(self) -> None:
        self.engine: Engine | None = None
        self.state, self.tried = State(), State()
        self.heard: Tensor | None = None  # the input of the receivers under trial
        self.variants: Tensor | None = None
        self.screen: Screen | None = None
        self.measure: Measure | None = None

    def attempt(self, plan: Plan, attempt: Attempt) -> None:
        engine, trials = self.engine or self._build(plan), self.trials
        self.state.adopt(engine.run(plan, self.state, neurons=trials.neurons), 0)
        tokens = engine.tokens_for[plan.input_need[list(attempt.receivers)].max()]
        differences = self.state.differences
        if self.heard is None:
            heard = (differences[sender] for sender in plan.sources[attempt.receivers[0]])
            self.heard = engine.hear(attempt.stage, heard, tokens)
        self.variants = self.heard
        if attempt.senders:
            self.variants = self.heard.new_empty(len(attempt.senders), *self.heard.shape[1:])
            before = self.heard
            for variant, senders in zip(self.variants.split(1), attempt.senders, strict=True):
                for sender in senders:
                    before = torch.sub(before, differences[sender][:, :tokens], out=variant)
        inputs = dict.fromkeys(attempt.receivers, self.variants)
        self.tried = engine.run(plan, self.state, inputs, neurons={**trials.neurons, **attempt.neurons})
        self.finals = torch.cat([self.state.final, self.tried.final])

    def accept(self, variant: int) -> None:
        if self.variants is not None:
            self.state.adopt(self.tried, variant)
            self.heard = self.variants[variant : variant + 1] if len(self.variants) > 1 else self.variants

    def losses(self, rows: slice) -> Tensor:
        """Of some of `finals`, summed over pairs."""
        study = self.trials.ablation.study
        measure = self.measure or study.metric.bind(study.network, self.batch, self.clean)
        self.measure = measure if self.resident else None
        return -study.metric.sign * measure(self.finals[rows]).double().sum(dim=1)

    def rises(self) -> Tensor:
        """For each variant, the rise in loss and its margin of error, summed over pairs."""
        if not self.trials.screened:
            rises = self.losses(slice(None)).diff()
            return torch.stack([rises, torch.zeros_like(rises)])
        assert self.clean is not None
        self.screen = self.screen or Screen(
            self.trials.ablation.study.network, self.batch, self.clean, self.finals[:1]
        )
        return torch.stack(self.screen.rises(self.finals)).double()

    def _build(self, plan: Plan) -> Engine:
        """The stages before the plan's first have all their edges, so they are as in the clean run."""
        ablation, stages = self.trials.ablation, stages_of(self.trials.graph)
        self.engine = engine = Engine(ablation, self.batch, clean=ablation.senders)
        self.state, clean = engine.start(), engine.runs.clean
        for stage in stages[: -len(plan.stages)]:
            self.state.differences.update(zip(stage.senders, engine.differences(clean, stage), strict=True))
        self.clean = clean["final", 0]
        del engine.runs
        return engine


class Trials:
    """The caller keeps the plan, and the `neurons` masks of split MLPs, in step with what is removed."""

    def __init__(self, ablation: Ablation, graph: Graph, threshold: float, absolute: bool) -> None:
        study = ablation.study
        self.ablation, self.graph, self.threshold, self.absolute = ablation, graph, threshold, absolute
        self.neurons: dict[int, Tensor] = {}
        self.screened = study.metric.is_kl and is_worth_screening(study.network)
        self._drift = 0.0
        self._losses: dict[int, float] = {}  # exact, by row of the benches' finals
        batches = list(ablation.batches(engine_streams(study.network)))
        room = residents(study.network, batches, engine_streams(study.network))
        self.benches = [Bench(self, batch, resident=index < room) for index, batch in enumerate(batches)]
        self._frugal = study.model.device.type == "cpu" and self.benches[-1].resident

    def variants_at_once(self, plan: Plan, receivers: Sequence[int]) -> int:
        """How many trials fill a batch. An input counts a quarter of a token that goes on through MLPs."""
        network, layout = self.ablation.study.network, self.benches[0].batch.layout
        counts, owners = (0, layout.reads, layout.moving), self.graph.owner[list(receivers)]
        need = np.append(plan.need, READS)[owners].max()
        tokens = max(counts[need], counts[plan.input_need[list(receivers)].max()] // 4)
        fitting = variants_at_once(network.device, tokens, bytes_per_token(network))
        return fitting if self.benches[-1].resident else max(fitting, WORTH_A_REBUILD)

    def next_size(self, size: int, kept: bool) -> int:
        """Trials after a keep are wasted, and keeps come in runs, so a CPU starts small again."""
        if not self._frugal:
            return MOST_VARIANTS
        return max(1, size // 3) if kept else 2 * size

    def move_on(self, forget: Sequence[int] = ()) -> None:
        """To other receivers. Those to `forget` have had their edges changed without a trial."""
        self._losses.clear()
        for bench in self.benches:
            bench.heard = None
            for receiver in forget:
                bench.state.known.pop(receiver, None)

    def remove(self, plan: Plan, attempt: Attempt) -> tuple[int, float | None]:
        """Make the removals up to the first that costs too much. Gives their number, and that cost."""
        estimates = []
        for bench in self.benches:
            bench.attempt(plan, attempt)
            estimates.append(bench.rises())
            if not bench.resident:
                bench.release()
        mean = torch.stack(estimates).sum(dim=0) / len(self.ablation.study.task)
        removed, cost = 0, None
        for rise, margin in check_finite(mean.cpu(), "a trial of ACDC").T.tolist():
            if self.screened and self._matters(rise, slack=margin + SLACK * abs(self.threshold)):
                rise = -self._loss(removed) + self._loss(removed + 1)
            if self._matters(rise):
                cost = rise
                break
            removed += 1
            self._drift += abs(rise)
        self._losses = {0: self._losses[removed]} if removed in self._losses else {}
        for bench in self.benches:
            if removed:
                bench.accept(removed - 1)
            bench.tried = State()
            if self._drift > RESCREEN_AFTER:
                bench.screen = None
        self._drift *= self._drift <= RESCREEN_AFTER
        return removed, cost

    def _matters(self, rise: float, slack: float = 0) -> bool:
        return (abs(rise) if self.absolute else rise) + slack >= self.threshold

    def _loss(self, row: int) -> float:
        if row not in self._losses:
            # A GPU takes the later rows too, and is not waited for again at each close call.
            rows = slice(row, row + 1 if self.benches[0].finals.is_cpu else None)
            totals = torch.stack([bench.losses(rows) for bench in self.benches]).sum(dim=0)
            self._losses.update(enumerate((totals / len(self.ablation.study.task)).tolist(), row))
        return self._losses[row]

"""A look at a task before anyone waits for a search on it."""

from dataclasses import dataclass

import numpy as np
import torch

from mechx.core.heads import head_of
from mechx.core.model import Model, check_model
from mechx.tasks.metrics import usable_metrics
from mechx.tasks.study import Runs, Study
from mechx.tasks.task import Task

SHOWN_PAIRS = 3


@dataclass(repr=False)
class TaskCheck:
    name: str
    pairs: int
    tokens: list[dict[str, list[str]]]  # of the first pairs: clean, corrupt, answer, wrong
    clean: dict[str, float]  # each metric's mean
    corrupt: dict[str, float]
    accuracy: float | None  # the share of clean prompts where the answer beats the wrong one
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        lines = [f"Task {self.name!r}, {self.pairs} pairs"]
        for pair in self.tokens:
            columns = [
                (repr(a), repr(b), "^" * (a != b))
                for a, b in zip(pair["clean"], pair["corrupt"], strict=True)
            ]
            for row, title in enumerate(("clean", "corrupt", "")):
                cells = (column[row].ljust(max(map(len, column))) for column in columns)
                lines.append(f"  {title:<8}{' '.join(cells)}".rstrip())
            lines += [
                f"  {side:<8}{' '.join(map(repr, pair[side]))}" for side in ("answer", "wrong") if pair[side]
            ]
            lines.append("")
        lines.append(f"  {'':<12}{'clean':>10}{'corrupt':>10}")
        lines += [
            f"  {name:<12}{value:>10.3f}{self.corrupt[name]:>10.3f}" for name, value in self.clean.items()
        ]
        if self.accuracy is not None:
            lines.append(f"  The answer beats the wrong one in {self.accuracy:.0%} of the clean prompts.")
        return "\n".join(
            lines + (self.problems or ["The model does the task, and the corrupt prompts undo it."])
        )


def check_task(model: Model, task: Task) -> TaskCheck:
    """The tokens side by side, and whether the model does the task at all."""
    check_model(model)
    names = usable_metrics(task, head_of(model.hf))
    study = Study(model, task, *names)
    with study.running():
        by_batch = []
        for batch in study.batches(streams=2):
            runs = Runs(study, batch, ())
            finals = torch.cat([runs.clean["final", 0], runs.corrupt["final", 0]])
            by_batch.append(torch.stack([measure(finals) for measure in runs.measures]))
    values = dict(zip(map(str, names), torch.cat(by_batch, dim=-1).cpu().numpy(), strict=True))
    clean, corrupt = ({name: float(v[side].mean()) for name, v in values.items()} for side in (0, 1))
    accuracy = float((values["logit_diff"][0] > 0).mean()) if "logit_diff" in values else None
    problems = []
    if same := [pair.where for pair, ids in zip(task, study.pairs, strict=True) if ids.clean == ids.corrupt]:
        problems.append(f"{len(same)} pairs have the same clean and corrupt tokens, the first at {same[0]}.")
    if accuracy is not None and accuracy < 0.7:
        problems.append("The model does not do this task reliably, so a circuit would explain little.")
    gap = -np.diff(values["logit_diff" if "logit_diff" in values else names[-1]], axis=0)[0]
    if corrupt.get("kl", np.inf) < 0.01 or (
        names != ["kl"] and gap.mean() <= 2 * gap.std() / len(gap) ** 0.5
    ):
        problems.append(
            "The corrupt prompts do not clearly undo the behaviour, so patching has little to find."
        )

    def text(ids: tuple[int, ...]) -> list[str]:
        return [model.hf.config.id2label[i] for i in ids] if model.kind == "classifier" else model.tokens(ids)

    tokens = [
        {"clean": model.tokens(pair.clean), "corrupt": model.tokens(pair.corrupt)}
        | {side: text(next(iter(getattr(pair, side)), ())) for side in ("answer", "wrong")}
        for pair in study.pairs[:SHOWN_PAIRS]
    ]
    return TaskCheck(task.name, len(task), tokens, clean, corrupt, accuracy, problems)

"""One prompt and its answer on one page: words, components and training examples, each checked."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mechx import files
from mechx.core.heads import head_of
from mechx.core.model import Model, check_model
from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice
from mechx.features.checks import deletion_curve
from mechx.features.prompt import Text, Units
from mechx.features.shapley import shap
from mechx.patching.activations import patch
from mechx.reports.components import contrasts, key_spans, knock_out
from mechx.tasks.encoding import encode_task
from mechx.tasks.metrics import MetricName
from mechx.tasks.task import Task
from mechx.training.check import check_influence
from mechx.training.index import GradientIndex
from mechx.version import __version__

FORMAT_VERSION = 1
MOST_WORDS = 80  # a longer prompt is explained by sentence
CONTRASTS, CONTRAST_TOKENS = 4, 256  # as many copies as fit in this many tokens, and at least one
EXAMPLES = 5


@dataclass(repr=False)
class Report:
    """`scores` holds words, words_check, heads, mlps, heads_check, examples and examples_check."""

    scores: dict[str, Scores]
    contrasts: list[str] = field(default_factory=list)  # the corrupt prompts behind heads and mlps
    omitted: dict[str, str] = field(default_factory=dict)  # why "heads" or "examples" is missing
    version: str = __version__

    def __getitem__(self, name: str) -> Scores:
        check_choice("part of this report", name, self.scores)
        return self.scores[name]

    def __repr__(self) -> str:
        from mechx.views.report import report_text

        return report_text(self)

    def _repr_html_(self) -> str:
        from mechx.views.report import report_html

        return str(report_html(self))

    def save(self, path: files.PathLike) -> None:
        """Write .html, or .json, which `mechx.load` reads back."""
        from mechx.views.page import page

        suffix = Path(path).suffix.lower()
        check_choice("file type", suffix, (".html", ".json"))
        if suffix == ".json":
            files.write_json(path, "report", FORMAT_VERSION, asdict(self))
        else:
            files.write_text(path, page(f"Why did {self['words'].model} say that?", self._repr_html_()))

    @classmethod
    def from_document(cls, document: Any, path: files.PathLike) -> "Report":
        body = files.open_document(document, "report", FORMAT_VERSION, path)
        with files.parsing(path):
            scores = {name: Scores(**each) for name, each in body["scores"].items()}
            return cls(**{**body, "scores": {"words": scores["words"], **scores}})


def report(
    model: Model,
    text: Text,
    *,
    target: str | None = None,
    foil: str | None = None,
    index: GradientIndex | files.PathLike | None = None,
    corrupt: str | None = None,
    units: Units | None = None,
    budget: int | None = None,
    max_new_tokens: int = 8,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Explain `target`, or the model's own answer, by its words, its heads and, given an `index`, its data.

    Heads are patched between the text and copies with random words in place of its key ones, or `corrupt`.
    """
    check_model(model)
    if index is not None and not isinstance(index, GradientIndex):
        index = GradientIndex(model, index)
    if corrupt is not None and isinstance(text, str):
        encode_task(model, Task([{"clean": text, "corrupt": corrupt}], joined=True))
    units = units or ("sentence" if len(str(text).split()) > MOST_WORDS else "word")
    options: dict[str, Any] = {"seed": seed, "progress": progress}
    words = shap(
        model,
        text,
        target=target,
        foil=foil,
        units=units,
        budget=budget,
        max_new_tokens=max_new_tokens,
        **options,
    )
    words.info["raw_output"] = head_of(model.hf) == "regression"
    result = Report({"words": words, "words_check": deletion_curve(model, words, **options)})
    try:
        task = _task(model, words, corrupt, seed)
    except MechxError as error:
        if corrupt is not None:
            raise
        result.omitted["heads"] = str(error)
    else:
        metric: MetricName = "logprob" if foil is None else "logit_diff"
        result.contrasts = [pair.corrupt for pair in task]
        result.scores["heads"] = heads = patch(model, task, "head", metric=metric, progress=progress)
        result.scores["mlps"] = patch(model, task, "mlp", metric=metric, progress=progress)
        result.scores["heads_check"] = knock_out(model, task, heads, metric, seed)
    if index is None:
        result.omitted["examples"] = (
            "No gradient index was given. Build one with GradientIndex.build or mechx index."
        )
    else:
        try:
            examples = index.query(  # the answer's spacing is checked above, or is the model's own
                {"text": text, "joined": True},
                k=EXAMPLES,
                target=words.target,
                foil=words.foil,
                highlight=EXAMPLES,
            )
            steps = check_influence(model, examples, examples=EXAMPLES, **options)
            result.scores |= {"examples": examples, "examples_check": steps}
        except MechxError as error:
            result.omitted["examples"] = str(error)
    return result


def _task(model: Model, words: Scores, corrupt: str | None, seed: int) -> Task:
    """Pairs whose clean side has the very tokens, prompt and answer, that `words` explain."""
    model.network()  # refuses a model that cannot be patched
    if words.raw_output:
        raise MechxError(
            f"{model.name} has a regression head, which gives no probabilities. "
            "Call mechx.patch with a function as its metric."
        )
    text, cut = words.text, 0
    if model.encode(text) != words.token_ids:  # a chat template wrote the start token that encode() adds
        cut = len(text) - len(text.removeprefix(model.tokenizer.bos_token or ""))
    if corrupt is None:
        spans = [(start - cut, end - cut) for start, end in key_spans(words)]
        count = min(CONTRASTS, max(1, CONTRAST_TOKENS // len(words.token_ids)))
        corrupts = contrasts(model, text[cut:], spans, count, seed)
    else:
        corrupts = [corrupt]
    answers = {"clean": text[cut:], "answer": words.target, "wrong": words.foil}
    task = Task([{**answers, "corrupt": each} for each in corrupts], name="report", joined=True)
    pair = encode_task(model, task)[0]
    if (list(pair.clean), list(pair.answer[0])) != (words.token_ids, words.replay["target"]["answer"]):
        raise MechxError(
            "As text, the prompt and its answer give other tokens than were explained. Give a target."
        )
    return task

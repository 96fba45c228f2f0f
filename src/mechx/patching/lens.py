"""Reading the residual stream through the unembedding: by layer, and by what each part wrote."""

import torch
from torch import Tensor

from mechx.core.batching import wide
from mechx.core.layout import Layout
from mechx.core.model import Model, check_model
from mechx.core.network import Network, Trace
from mechx.core.norms import Norm
from mechx.core.scores import Scores
from mechx.core.sites import Site
from mechx.core.text import check_leading_space
from mechx.errors import MechxError
from mechx.tasks.encoding import encode_task
from mechx.tasks.metrics import MetricLike, log_softmax
from mechx.tasks.study import Runs, Study
from mechx.tasks.tally import Tally
from mechx.tasks.task import Task


def logit_lens(
    model: Model, text: str | Task, *, target: str | None = None, metric: MetricLike = "logit_diff"
) -> Scores:
    """What the model would say if it stopped after each layer, with the final norm applied afresh.

    For a text: at each position, the log-probability of `target`, or else of the model's final choice
    there; `.predictions` holds each layer's own choice. For a task: the metric on its clean prompts.
    """
    check_model(model)
    if isinstance(text, Task):
        if target is not None:
            raise MechxError("target= is for a text. A task has its own answers.")
        return _lens_on_task(Study(model, text, metric))
    if not isinstance(text, str) or model.kind == "classifier":
        raise MechxError("logit_lens takes a Task, or a text for a language model.")
    network, ids = model.network(), model.encode(text)
    model.check_length(len(ids), "The text")
    points = network.every("embed", "resid_post")
    with model.session():
        trace = network.record(network.frame([ids], Layout([ids], model.device)), points, reads_only=False)
        wanted = network.logits(trace["final", 0][0]).argmax(dim=-1, keepdim=True)
        if target is not None:
            wanted.fill_(_one_token(model, text, target))
        values, choices = [], []
        for point in points:
            log_probabilities = log_softmax(network.logits(trace[point][0]))
            values.append(log_probabilities.gather(-1, wanted)[:, 0].tolist())
            choices.append(model.tokens(log_probabilities.argmax(dim=-1).tolist()))
    return Scores(
        torch.tensor(values, dtype=torch.float64).numpy(),
        [Site(*point).name for point in points],
        "logit_lens",
        model.name,
        {"text": text, "target": target},
        axes=[[f"{index}: {token}" for index, token in enumerate(model.tokens(ids))]],
        cell="{} at {}",
        view="heatmap",
        info={"predictions": choices},
    )


def direct_attribution(model: Model, task: Task, *, batch_size: int | None = None) -> Scores:
    """Each part's direct share of the clean logit difference, with the final norm's scale held fixed.

    With "bias", which gathers the constant terms, the shares add up to the whole.
    """
    study = Study(model, task, "logit_diff", batch_size=batch_size)
    network, tally = study.network, Tally()
    network.require_additive("direct logit attribution")
    if network.logit_cap or network.unembedding is None:
        raise MechxError(f"The logits of {model.name} are not linear in its final stream. Use path_patch.")
    for pair, ids in zip(task, study.pairs, strict=True):
        if [len(alternative) for alternative in ids.answer + ids.wrong] != [1, 1]:
            raise MechxError(
                f"{pair.where}: direct_attribution needs one answer and one wrong answer of a token each."
            )
    heads, labels = range(network.heads), ["embed"]
    for layer in range(len(network.blocks)):
        labels += [*(Site("head", layer, head).name for head in heads), Site("mlp", layer).name]
    with study.running():
        for batch in study.batches(streams=4, skip=False):
            runs = Runs(study, batch, (), network.every("embed", "z", "mlp"))
            answer, wrong = network.unembedding.weight[batch.candidates.token[:, :, 0, 0]].unbind(1)
            final = runs.clean["final", 0][0]
            norm = Norm(network.final_norm, final)
            direction = norm.centred((wide(answer) - wrong) * norm.gain) * norm.at(final)[0]
            direction *= network.logit_scale
            shares = (wide(_written(network, runs.clean, len(batch))) * direction).sum(dim=-1)
            tally.add(torch.cat([shares, runs.measure(runs.clean["final", 0]) - shares.sum(dim=0)]))
    return tally.scores(study, "direct_attribution", [[*labels, "bias"]], {})


def _lens_on_task(study: Study) -> Scores:
    points, tally = study.network.every("embed", "resid_post"), Tally()
    with study.running():
        for batch in study.batches(streams=2, skip=False):
            runs = Runs(study, batch, (), points)
            tally.add(
                runs.measure(torch.cat([runs.clean[point][:, : batch.layout.reads] for point in points]))
            )
    return tally.scores(study, "logit_lens", [[Site(*point).name for point in points]], {})


def _one_token(model: Model, text: str, target: str) -> int:
    check_leading_space(model, text, target, "target", "give a Task with joined=True")
    task = Task([{"clean": text, "corrupt": text, "answer": target}], joined=True)
    (ids,) = encode_task(model, task)[0].answer
    if len(ids) != 1:
        raise MechxError(
            f"The lens follows one token, and {target!r} is {model.tokens(ids)}. Give it a Task."
        )
    return ids[0]


def _written(network: Network, trace: Trace, reads: int) -> Tensor:
    """Every sender's output at the reads, as [sender, read, width]."""
    parts = [trace["embed", 0][:, :reads]]
    for layer, block in enumerate(network.blocks):
        shares = block.attention.shares(trace["z", layer][..., :reads, :], range(network.heads))
        parts += [shares[:, 0], trace["mlp", layer][:, :reads]]
    return torch.cat(parts)

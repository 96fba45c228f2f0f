"""The least model work that a job needs, in seconds of the bare model on mechx's kernels.

Each is a context manager that surrounds the job, and gives a function to call once the job has been timed.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import reference
import torch
from harness import measure

import mechx
from mechx.core import network
from mechx.core.attention import Attention
from mechx.core.parts import Mlp
from mechx.tasks.study import Study
from mechx.training.gradients import Engine

Seconds = Iterator[Callable[[], float]]


def on_task(model: mechx.Model, task: mechx.Task, fast_pass: float) -> dict[str, float]:
    """After the first run, only tokens from the first difference on count; for a patch, only later layers."""
    layouts = [batch.layout for batch in Study(model, task, "kl").batches(streams=1)]
    rerun = fast_pass * sum(layout.moving for layout in layouts) / sum(layout.total for layout in layouts)
    layers, heads, both = model.config.num_hidden_layers, model.config.num_attention_heads, fast_pass + rerun
    return {
        "one run": fast_pass,
        "both runs": both,
        "three runs": both + rerun,
        "five gradients": both + 9 * rerun,
        "layers": both + layers / 2 * rerun,
        "heads": both + heads * layers / 2 * rerun,
    }


@cache
def _fast_pass(model: mechx.Model, prompts: tuple[str, ...]) -> float:
    """In batches that suit the bare model best."""
    rows = max(1, 512 // len(model.encode(prompts[0])))
    some = mechx.Task({"clean": text, "corrupt": text} for text in prompts[: 2 * rows])
    seconds = sum(reference.forward_pass(model, some[i : i + rows], 3)[1] for i in range(0, len(some), rows))
    return seconds * _tokens(model, prompts) / _tokens(model, prompts[: len(some)])


def _tokens(model: mechx.Model, prompts: tuple[str, ...]) -> int:
    return sum(len(model.encode(prompt)) for prompt in prompts)


@contextmanager
def passes(kind: str, results: dict) -> Seconds:
    model, task = results["model"], results["task"]
    yield lambda: on_task(model, task, _fast_pass(model, tuple(pair.clean for pair in task)))[kind]


@contextmanager
def reached(results: dict) -> Seconds:
    """For a search: the products with the weights of the heads, MLPs and output rows that its runs reach."""
    model, prompts, count = results["model"], tuple(pair.clean for pair in results["task"]), [0]
    width, blocks = model.config.hidden_size, model.network().blocks
    mlp, head = blocks[0].mlp.width * (3 if blocks[0].mlp.gate else 2), blocks[0].attention.width
    projected = sum(len(projection.weight) for projection in blocks[0].attention.projections)

    def counted(owner: object, name: str, size: Callable[..., int]):
        own = getattr(owner, name)

        def call(*args):
            count[0] += size(*args) * (1 + torch.is_grad_enabled())
            return own(*args)

        return patch.object(owner, name, call)

    with ExitStack() as stack:
        for counter in (
            counted(Mlp, "neurons", lambda _, x: x.numel() * mlp),
            counted(Attention, "projected", lambda _, x: x.numel() * projected),
            counted(Attention, "project", lambda _, __, x, *___: x.numel() * head),
            counted(Attention, "output", lambda _, z: z.numel() * width),
            counted(Attention, "shares", lambda _, z, __: z.numel() * width),
            counted(network, "linear", lambda x, weight, _: x.numel() * len(weight)),
        ):
            stack.enter_context(counter)
        each_token = len(blocks) * width * (mlp + projected + head * blocks[0].attention.heads)
        whole = _tokens(model, prompts) * each_token + len(prompts) * width * model.config.vocab_size
        yield lambda: _fast_pass(model, prompts) * count[0] / whole


@contextmanager
def sent(results: dict, gradients: bool = False) -> Seconds:
    """For a text: bare passes over as many tokens as the job sent, in rows as long and with no padding."""
    model, calls = results["model"], []

    def note(_, __, inputs: dict) -> None:
        ids, mask, decoder = map(inputs.get, ("input_ids", "attention_mask", "decoder_input_ids"))
        padded = mask is not None and mask.ndim == 2
        tokens = int(mask[:, -ids.shape[1] :].sum()) if padded else ids.numel()
        calls.append((tokens, len(ids), 0 if decoder is None else decoder.shape[1]))

    def seconds() -> float:
        tokens, rows = sum(call[0] for call in calls), sum(call[1] for call in calls)
        length = round(tokens / rows)
        together = max(1, round(min(tokens, 1024) / length))
        with model.session(gradients):
            bare = partial(_bare_pass, model, together, length, calls[-1][2], gradients)
            return measure(bare, repeats=3).seconds * tokens / (together * length)

    with model.hf.register_forward_pre_hook(note, with_kwargs=True):
        yield seconds


def _bare_pass(model: mechx.Model, rows: int, length: int, answer: int, gradients: bool) -> None:
    """Unembedding one position, or an encoder-decoder's whole answer."""
    ids = torch.randint(1000, 2000, (rows, length + answer))
    embedded = model.hf.get_input_embeddings()(ids[:, :length]).detach().requires_grad_(gradients)
    options = {"causal": {"logits_to_keep": 1}, "seq2seq": {"decoder_input_ids": ids[:, length:]}}
    runner = model.hf.base_model if model.kind == "masked" else model.hf
    output = runner(inputs_embeds=embedded, **options.get(model.kind, {}))[0]
    if gradients:
        torch.autograd.grad(output[..., 0].sum(), embedded)


@contextmanager
def backward_passes(results: dict) -> Seconds:
    """For influence: the time that the job spent in the model's forward and backward passes."""
    own, spent = Engine._backward, []

    def timed(*args):
        start, batch = time.perf_counter(), own(*args)
        spent.append(time.perf_counter() - start)
        return batch

    with patch.object(Engine, "_backward", timed):
        yield lambda: sum(spent)

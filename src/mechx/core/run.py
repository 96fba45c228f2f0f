"""One forward pass over texts, with named sites cached, edited and differentiated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mechx.core.batching import check_finite, pad
from mechx.core.hooks import borrowed
from mechx.core.layout import Layout
from mechx.core.network import Point, Tap
from mechx.core.sites import BY_HEAD, Site, parse_site
from mechx.errors import MechxError

if TYPE_CHECKING:
    from mechx.core.model import Model

Texts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Tensor
Edit = Callable[[Tensor], Tensor] | Tensor | float


@dataclass(repr=False)
class Run:
    """Tensors are [text, position, …], padded on the right; `mask` is 1 at real tokens."""

    model: "Model"
    ids: Tensor
    mask: Tensor
    logits: Tensor = field(init=False)
    cache: dict[str, Tensor] = field(default_factory=dict)
    grads: dict[str, Tensor] = field(default_factory=dict)

    @property
    def last_logits(self) -> Tensor:
        """At each text's final token; a classifier's logits as they are."""
        if self.logits.ndim == 2:
            return self.logits
        last = (self.mask.sum(dim=1) - 1).clamp(max=self.logits.shape[1] - 1).to(self.logits.device)
        return self.logits.take_along_dim(last[:, None, None], dim=1)[:, 0]

    @property
    def tokens(self) -> list[list[str]]:
        return [
            self.model.tokens(ids[mask.bool()].tolist())
            for ids, mask in zip(self.ids, self.mask, strict=True)
        ]

    def __repr__(self) -> str:
        return f"Run(logits {list(self.logits.shape)}, cache {list(self.cache)})"


def run_model(
    model: "Model",
    texts: Texts,
    cache: str | Iterable[str],
    edits: Mapping[str, Edit],
    grad: Callable[[Run], Tensor] | None,
) -> Run:
    rows = _rows(model, texts)
    run = Run(model, *pad(rows, model.pad_id, model.device))
    names = [cache] if isinstance(cache, str) else list(cache)
    if grad and not names:
        raise MechxError("grad= gives gradients at the cached sites, so name some in cache=.")
    if not isinstance(edits, Mapping):
        raise MechxError("edits maps sites to functions, such as {'m3': lambda x: 0 * x}.")
    with borrowed(model.hf), torch.set_grad_enabled(grad is not None):
        # A decoder's classification head finds the last token by the padding id, which it may not have.
        if names or edits or (model.kind == "classifier" and model.anatomy.causal):
            _tapped(run, rows, names, edits, grad)
        else:
            run.logits = model.hf(input_ids=run.ids, attention_mask=run.mask, **_decoder_start(run)).logits
    run.logits = run.logits.detach()
    if run.logits.isnan().any():
        check_finite(run.logits, "the logits")
    return run


def _rows(model: "Model", texts: Any) -> list[list[int]]:
    texts = texts.tolist() if hasattr(texts, "tolist") else texts
    if not isinstance(texts, Sequence) or (not texts and texts != ""):
        raise MechxError("Give a text, a list of texts, or token ids.")
    if isinstance(texts, str) or isinstance(texts[0], Integral):
        texts = [texts]
    vocabulary = model.hf.get_input_embeddings().weight.shape[0]
    rows = []
    for number, text in enumerate(texts, start=1):
        row = (
            model.encode(text)
            if isinstance(text, str)
            else text.tolist()
            if hasattr(text, "tolist")
            else text
        )
        if not isinstance(row, Sequence) or not all(isinstance(i, int) and 0 <= i < vocabulary for i in row):
            raise MechxError(f"Text {number} is neither a string nor token ids from 0 to {vocabulary - 1}.")
        model.check_length(len(row), f"Text {number}")
        rows.append(list(row))
    return rows


def _decoder_start(run: Run) -> dict[str, Tensor]:
    if run.model.kind != "seq2seq":
        return {}
    return {"decoder_input_ids": torch.full_like(run.ids[:, :1], run.model.hf.config.decoder_start_token_id)}


def _tapped(
    run: Run,
    rows: list[list[int]],
    names: list[str],
    edits: Mapping[str, Edit],
    grad: Callable[[Run], Tensor] | None,
) -> None:
    network, layout = run.model.network(), Layout(rows, run.model.device)
    sites: dict[Point, dict[str, Site]] = defaultdict(dict)
    for name in [*edits, *names]:
        site = parse_site(name, network)
        sites[site.point][name] = site
    probes: dict[str, Tensor] = {}

    def visit(name: str, value: Tensor) -> Tensor:
        if name in edits:
            value = _edited(name, edits[name], value)
        if name in names:
            if grad:
                probes[name] = torch.zeros_like(value, requires_grad=True)
                value = value + probes[name]
            run.cache[name] = value.clone()
        return value

    def tap(here: dict[str, Site]) -> Tap:
        def at_sites(packed: Tensor) -> Tensor:
            for name, site in here.items():
                value = visit(name, _public(_select(packed, site), site, layout))
                if grad or name in edits:
                    packed = packed.clone()
                    _select(packed, site).copy_(_packed(value, site, layout))
            return packed

        return at_sites

    at_logits = sites.pop(("logits", 0), {})
    taps = {point: tap(here) for point, here in sites.items()}
    final = layout.unpack(network.forward(network.frame(rows, layout), taps, reads_only=False)[0])
    if run.model.kind == "classifier":
        final = final[range(len(rows)), [len(row) - 1 if run.model.causal else 0 for row in rows]]
    run.logits = network.logits(final)
    for name in at_logits:
        run.logits = visit(name, run.logits)
    if grad:
        objective = grad(run)
        if not isinstance(objective, Tensor) or not objective.requires_grad:
            raise MechxError("grad= must return a tensor computed from the run's logits or cache.")
        found = torch.autograd.grad(objective.sum(), list(probes.values()), materialize_grads=True)
        run.grads = dict(zip(probes, found, strict=True))
    run.cache = {name: run.cache[name].detach() for name in names}


def _select(packed: Tensor, site: Site) -> Tensor:
    """A view of the site's own part, as [token, …]."""
    x = packed[:, 0].transpose(0, 1) if site.kind in BY_HEAD else packed[0]
    return x if site.index is None else x[:, site.index]


def _public(x: Tensor, site: Site, layout: Layout) -> Tensor:
    x = layout.unpack(x)
    return x.transpose(1, 2) if site.kind == "pattern" and site.index is None else x


def _packed(x: Tensor, site: Site, layout: Layout) -> Tensor:
    return layout.pack(x.transpose(1, 2) if site.kind == "pattern" and site.index is None else x)


def _edited(name: str, edit: Edit, value: Tensor) -> Tensor:
    new = edit(value) if callable(edit) else edit
    try:
        return torch.as_tensor(new, dtype=value.dtype, device=value.device).expand_as(value)
    except (TypeError, RuntimeError, ValueError) as error:
        got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else repr(new)
        raise MechxError(
            f"The edit at {name} must give a tensor of shape {list(value.shape)}; got {got}."
        ) from error

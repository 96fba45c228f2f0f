"""One forward pass over texts, with named sites cached, edited and differentiated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, takewhile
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

Texts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | Tensor | Mapping[str, Any]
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
    cache: str | Iterable[str] | None,
    edits: Mapping[str, Edit],
    grad: Callable[[Run], Tensor] | None,
) -> Run:
    rows = _rows(model, texts)
    run = Run(model, *pad(rows, model.pad_id, model.device))
    names = [cache] if isinstance(cache, str) else list(() if cache is None else cache)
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


def _rows(model: "Model", given: Any) -> list[list[int]]:
    fields = given if isinstance(given, Mapping) else {"input_ids": given}
    texts, rows = _batch(fields.get("input_ids")), []
    for number, text in enumerate(texts, start=1):
        row = model.encode(text) if isinstance(text, str) else text
        if not isinstance(row, Sequence) or not all(isinstance(i, Integral) for i in row):
            raise MechxError(f"Text {number} is neither a string nor token ids.")
        rows.append(list(map(int, row)))
    if "token_type_ids" in fields and any(map(any, _batch(fields["token_type_ids"]))):
        raise MechxError("Pairs of texts with token_type_ids are not supported. Give single texts.")
    if "attention_mask" in fields:
        masks = _batch(fields["attention_mask"])
        if list(map(len, masks)) != list(map(len, rows)):
            raise MechxError("attention_mask and input_ids differ in shape.")
        rows = [list(compress(row, mask)) for row, mask in zip(rows, masks, strict=True)]
    for number, row in enumerate(rows, start=1):
        model.check_ids(row, f"Text {number}")
        model.check_length(len(row), f"Text {number}")
    if "attention_mask" not in fields and not any(isinstance(text, str) for text in texts):
        _check_unpadded(model, rows)
    return rows


def _batch(given: Any) -> list[Any]:
    """One text or several, as a list of strings and plain lists."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    given = plain(given)
    if not isinstance(given, Sequence) or (not given and given != ""):
        raise MechxError("Give a text, a list of texts, token ids, or a tokenizer's output.")
    return [given] if isinstance(given, str) or isinstance(given[0], Integral) else list(map(plain, given))


def _check_unpadded(model: "Model", rows: list[list[int]]) -> None:
    """The end token often pads, too. One start token, or one end token on every row, is part of the text."""
    if len(set(map(len, rows))) > 1:
        return
    try:
        source = model.tokenizer
    except MechxError:  # ids need no tokenizer
        source = model.config
    filler, end = (getattr(source, f"{name}_token_id", None) for name in ("pad", "eos"))
    starts = [getattr(each, "bos_token_id", None) for each in (source, model.config)]
    for side, opening in ((rows, starts), ([row[::-1] for row in rows], [])):
        allowed = [*opening, end] if all(row[0] == end for row in side) else opening
        for number, row in enumerate(side, start=1):
            repeats = len(list(takewhile(row[0].__eq__, row)))
            if row[0] in (filler, end) and repeats > (row[0] in allowed):
                raise MechxError(
                    f"Text {number} is padded with token {row[0]}, which would be read as text. Pass the "
                    "tokenizer's whole output, or {'input_ids': …, 'attention_mask': …}."
                )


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

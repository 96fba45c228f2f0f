"""The user's Hugging Face model, with what mechx needs to know about it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mechx.core import batching, bridge
from mechx.core.hooks import borrowed, fast_kernels
from mechx.core.loading import check_adapters, kind_of, load_model, load_tokenizer
from mechx.core.network import Network
from mechx.core.run import Edit, Run, Texts, run_model
from mechx.core.verify import Anatomy, examine, signature
from mechx.errors import MechxError
from mechx.files import PathLike

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Model:
    """A hub name, a folder, or a loaded `transformers` model, which is left as it was found.

    `device`, `dtype`, `revision` and `trust_remote_code` apply when mechx does the loading.
    `device="auto"` spreads the model over the GPUs.
    """

    def __init__(
        self,
        model: PathLike | nn.Module,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        hub = {"revision": revision, "trust_remote_code": trust_remote_code}
        if not isinstance(model, nn.Module):
            model = load_model(model, device, dtype, hub)
        elif device or dtype:
            raise MechxError("mechx does not move or cast a loaded model. Call .to() on it first.")
        self.bridge = model if bridge.is_bridge(model) else None  # of TransformerLens
        if self.bridge is not None:
            model, tokenizer = bridge.unbridged(model), tokenizer or bridge.own_tokenizer(model, hub)
        check_adapters(model)
        # A PEFT wrapper puts its adapters inside the model that it wraps.
        self.hf: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        self.kind = kind_of(self.hf)
        self.name = str(self.hf.name_or_path) or type(self.hf).__name__
        self._tokenizer = os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
        self._hub = hub
        self._examined = signature(self.hf), examine(self.hf, self.device)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.kind}, {self.dtype}, {self.device})"

    def run(
        self,
        texts: Texts,
        cache: str | Iterable[str] | None = (),
        edits: Mapping[str, Edit] | None = None,
        grad: Callable[[Run], torch.Tensor] | None = None,
    ) -> Run:
        """Run texts, token ids or a tokenizer's output as one batch.

        `cache` names the sites to keep. `edits` maps sites to a function of their value, or to a new
        value. `grad` is a function of the run; its gradient at each cached site goes to `run.grads`.
        """
        return run_model(self, texts, cache, edits or {}, grad)

    @property
    def anatomy(self) -> Anatomy:
        if (now := signature(self.hf)) != self._examined[0]:
            self._examined = now, examine(self.hf, self.device)
        return self._examined[1]

    @property
    def causal(self) -> bool:
        """Whether a token sees only those before it, as found by the last check."""
        return self._examined[1].causal

    def network(self) -> Network:
        """The model as separate steps, for methods that look inside it."""
        anatomy = self.anatomy
        if anatomy.family is None:
            raise MechxError(
                f"Sites, patching and circuits are not supported on {type(self.hf).__name__}: "
                f"{anatomy.problem}."
            )
        return Network(self.hf, anatomy.family, self.device)

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None or isinstance(self._tokenizer, str):
            self._tokenizer = load_tokenizer(self._tokenizer or self.hf.name_or_path, self._hub)
        return self._tokenizer

    @property
    def config(self) -> Any:
        return self.hf.config.get_text_config()

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        table = self.hf.get_input_embeddings()
        if table.weight.is_meta and (hook := getattr(table, "_hf_hook", None)):  # offloaded by accelerate
            return torch.device(getattr(hook, "hooks", [hook])[0].execution_device)
        return table.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hf.dtype

    @property
    def pad_id(self) -> int:
        return getattr(self.config, "pad_token_id", None) or 0

    @property
    def context(self) -> int | None:
        """The most tokens that the model can read, if it has a limit."""
        limit = getattr(self.config, "max_position_embeddings", None)
        table = getattr(getattr(self.hf.base_model, "embeddings", None), "position_embeddings", None)
        reserved = getattr(table, "padding_idx", None)  # RoBERTa counts positions from its padding id
        return limit if limit is None or reserved is None else limit - reserved - 1

    def fingerprint(self, offloaded: bool = False) -> str:
        """A hash of the weights in memory, or else of the `offloaded` ones.

        Each row's bits are summed as integers, which is fast, and exact on any device.
        """
        digest = hashlib.sha256()
        for name, parameter in self.hf.named_parameters():
            digest.update(f"{name}{tuple(parameter.shape)}".encode())
            if parameter.is_meta == offloaded:
                values = _offloaded(self.hf, name) if offloaded else parameter.detach()
                words = torch.atleast_1d(values).view(WORDS[values.itemsize])
                digest.update(words.sum(-1, dtype=words.dtype).cpu().numpy().tobytes())
        return digest.hexdigest()

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids for a text."""
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        self.check_ids(ids, repr(text[:40]))
        return ids

    def tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in ids]

    def check_length(self, length: int, what: str) -> None:
        if length == 0:
            raise MechxError(f"{what} has no tokens.")
        if self.context is not None and length > self.context:
            raise MechxError(
                f"{what} has {length:,} tokens, and {self.name} reads at most {self.context:,}. Shorten it."
            )

    def check_ids(self, ids: Iterable[int], what: str) -> None:
        size = self.hf.get_input_embeddings().weight.shape[0]
        if wrong := [token for token in ids if not 0 <= token < size]:
            raise MechxError(
                f"{what}: {self.name} has no token {wrong[0]}, only token ids from 0 to {size - 1}. Use the "
                "model's own tokenizer; after adding tokens, call resize_token_embeddings."
            )

    def check_open_ended(self) -> None:
        """A causal model's answer must follow the prompt's own last token."""
        if self.kind != "causal":
            return
        last = self.encode("a")[-1:]
        if last != self.tokenizer("a", add_special_tokens=False)["input_ids"][-1:]:
            raise MechxError(
                f"The tokenizer ends every text with {self.tokens(last)[0]!r}, so the answer would come "
                "after the end. Load it with add_eos_token=False, and pass it: Model(model, tokenizer)."
            )

    def token_budget(self, gradients: bool = False, extra_bytes: int = 0) -> int:
        """Tokens in one batch, where the caller holds `extra_bytes` for each besides the model's own use."""
        layers = self.config.num_hidden_layers if gradients else 1
        held = 24 * layers * self.config.hidden_size * self.dtype.itemsize
        return batching.token_budget(self.device, held + extra_bytes)

    @contextmanager
    def session(self, gradients: bool = False) -> Iterator[None]:
        """The setting for calls to `self.hf`: no dropout, no weight gradients, fast kernels."""
        with borrowed(self.hf), fast_kernels(self.hf), torch.set_grad_enabled(gradients):
            yield


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise MechxError(f"Expected a mechx.Model, got {type(model).__name__}. Wrap it: mechx.Model(model).")


def _offloaded(hf: nn.Module, name: str) -> torch.Tensor:
    from accelerate.utils import align_module_device

    with align_module_device(hf.get_submodule(name.rpartition(".")[0])):
        return hf.get_parameter(name).detach()


def can_pad(model: Model) -> bool:
    """A classifier on a decoder finds the end of a text by its padding id."""
    return model.kind != "classifier" or getattr(model.config, "pad_token_id", None) is not None

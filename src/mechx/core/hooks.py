"""The only code that touches the user's model. Every change is undone when its block ends."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from mechx.core.kernels import ONEDNN, FastLinear, fused


class Stop(Exception):
    """Raised by a hook to end a forward pass early; `hooked` absorbs it."""


@contextmanager
def hooked(
    after: Mapping[nn.Module, Callable[..., Any]] | None = None,
    before: Mapping[nn.Module, Callable[..., Any]] | None = None,
    instead: Mapping[nn.Module, Callable[..., Any]] | None = None,
) -> Iterator[None]:
    """Run `after(module, args, output)`, `before(module, args)` or `instead(*args, **kwargs)` at modules."""
    with ExitStack() as stack:
        for module, hook in (after or {}).items():
            stack.enter_context(module.register_forward_hook(hook))
        for module, hook in (before or {}).items():
            stack.enter_context(module.register_forward_pre_hook(hook))
        for module, forward in (instead or {}).items():
            stack.enter_context(swapped(module, "forward", forward))
        try:
            yield
        except Stop:
            return


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object's attribute another value for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def borrowed(hf: nn.Module) -> Iterator[None]:
    """The model without dropout or weight gradients."""
    training = [module for module in hf.modules() if module.training]
    trainable = [parameter for parameter in hf.parameters() if parameter.requires_grad]
    try:
        for module in training:
            module.training = False
        for parameter in trainable:
            parameter.requires_grad_(False)
        with torch.inference_mode(False):
            yield
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def fast_kernels(hf: nn.Module) -> Iterator[None]:
    """Speeds up the model's own forward pass, and the backward pass through it."""
    with ExitStack() as stack:
        stack.enter_context(hooked(instead={m: fused(m) for m in hf.modules() if fused(m) is not m}))
        if ONEDNN and next(hf.parameters()).is_cpu:
            stack.enter_context(FastLinear())
        yield


@contextmanager
def eager_attention(hf: nn.Module) -> Iterator[None]:
    """The attention back end that makes explicit masks and returns its weights."""
    configs = {id(m.config): m.config for m in hf.modules() if hasattr(m, "config")}
    with ExitStack() as stack:
        for config in configs.values():
            stack.enter_context(swapped(config, "_attn_implementation_internal", "eager"))
        yield

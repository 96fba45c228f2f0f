"""A run's cache as TransformerLens holds it."""

from typing import Any

from torch import Tensor

from mechx.core.bridge import hooks_of
from mechx.core.run import Run
from mechx.core.sites import parse_site
from mechx.errors import MechxError


def to_activation_cache(run: Run, bridge: Any = None) -> Any:
    """The cached sites as an `ActivationCache`, under TransformerLens's names.

    Its helpers that read weights need a bridge: the one that the model was made from, or `bridge`.
    """
    try:
        from transformer_lens import ActivationCache
    except ImportError as error:
        raise MechxError("This needs TransformerLens: pip install 'mechx[lens]'.") from error
    network = run.model.network()
    hooks = hooks_of(network)
    tensors: dict[str, Tensor] = {}
    for name, tensor in run.cache.items():
        site = parse_site(name, network)
        names = [f"blocks.{site.layer}.{hook}" for hook, kind in hooks.items() if kind == site.kind]
        if site.index is not None or not names:
            raise MechxError(
                f"TransformerLens has no hook that holds just {name!r} in this model. "
                "Cache whole layers, such as 'a0.z' or 'blocks.0.hook_resid_pre'."
            )
        tensors |= dict.fromkeys(names, tensor)
    return ActivationCache(tensors, run.model.bridge if bridge is None else bridge)

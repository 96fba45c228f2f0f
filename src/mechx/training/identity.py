"""Whether a model is the one that an index was built with."""

import hashlib
import json
import math
from typing import Any

from mechx.core.model import Model
from mechx.errors import MechxError
from mechx.training.losses import forward
from mechx.training.parameters import trial_examples


def identify(model: Model) -> dict[str, Any]:
    vocabulary = json.dumps(sorted(model.tokenizer.get_vocab().items()))
    usage = model.encode("A trial, of 2 Cafés.\n")  # shows special tokens and normalisation
    with model.session():
        loss = float(forward(model, trial_examples(model)).loss())
    return {
        "name": model.name,
        "dtype": str(model.dtype),
        "weights": model.fingerprint(),
        "tokenizer": hashlib.sha256(f"{vocabulary}{usage}".encode()).hexdigest(),
        "trial_loss": loss,  # shows what weights do not: settings, and adapters that are switched off
    }


def check_same(built: dict[str, Any], given: dict[str, Any], index: object) -> None:
    """Compare the fields that `given` has."""
    tolerance = 1e-3 if built["dtype"] in ("torch.float32", "torch.float64") else 5e-2
    changed = [key for key in ("dtype", "weights", "tokenizer") if given.get(key, built[key]) != built[key]]
    loss = given.get("trial_loss", built["trial_loss"])
    if not changed and not math.isclose(loss, built["trial_loss"], rel_tol=tolerance, abs_tol=1e-4):
        changed = ["settings or active adapters"]
    if changed:
        raise MechxError(
            f"The index {index} was built with a different model: {built['name']}, {built['dtype']}. "
            f"This one differs in its {' and '.join(changed)}. Load that model, or build a new index."
        )

"""Every public name. Method packages are named so that none hides a function of the same name."""

from mechx.circuits.circuit import Circuit
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError

__all__ = [
    "Circuit",
    "MechxError",
    "Model",
    "Scores",
]

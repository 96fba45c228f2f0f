"""Every public name. Method packages are named so that none hides a function of the same name."""

from mechx.circuits.circuit import Circuit
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError
from mechx.experiment.run import run_experiment
from mechx.interop.mib import circuit_from_mib, scores_from_mib, to_mib
from mechx.results import load
from mechx.views.explorer import Explorer

__all__ = [
    "Circuit",
    "Explorer",
    "MechxError",
    "Model",
    "Scores",
    "circuit_from_mib",
    "load",
    "run_experiment",
    "scores_from_mib",
    "to_mib",
]

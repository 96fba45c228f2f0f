"""Every public name. Method packages are named so that none hides a function of the same name."""

from mechx import tasks
from mechx.circuits.acdc import acdc
from mechx.circuits.circuit import Circuit
from mechx.circuits.evaluation import assess, evaluate
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError
from mechx.experiment.run import run_experiment
from mechx.interop.lens import to_activation_cache
from mechx.interop.mib import circuit_from_mib, scores_from_mib, to_mib
from mechx.results import load
from mechx.tasks.check import check_task
from mechx.tasks.task import Task
from mechx.views.explorer import Explorer

__all__ = [
    "Circuit",
    "Explorer",
    "MechxError",
    "Model",
    "Scores",
    "Task",
    "acdc",
    "assess",
    "check_task",
    "circuit_from_mib",
    "evaluate",
    "load",
    "run_experiment",
    "scores_from_mib",
    "tasks",
    "to_activation_cache",
    "to_mib",
]

"""Every public name. Method packages are named so that none hides a function of the same name."""

from mechx import tasks
from mechx.circuits.acdc import acdc
from mechx.circuits.circuit import Circuit
from mechx.circuits.discover import discover
from mechx.circuits.eap import eap
from mechx.circuits.evaluation import assess, evaluate
from mechx.circuits.faithfulness import faithfulness, necessity
from mechx.circuits.published import published_circuit, roc
from mechx.core.model import Model
from mechx.core.scores import Scores
from mechx.errors import MechxError
from mechx.experiment.run import run_experiment
from mechx.features.attention import attention, attention_flow, attention_rollout
from mechx.features.checks import agreement, deletion_curve, insertion_curve, side_by_side
from mechx.features.comparison import compare_methods
from mechx.features.datasets import by_word, explain_all
from mechx.features.gradients import gradient_x_input, integrated_gradients, saliency
from mechx.features.lime import lime
from mechx.features.multilevel import multilevel
from mechx.features.occlusion import occlusion
from mechx.features.self_report import check_self_explanation
from mechx.features.shapley import shap
from mechx.interop.lens import to_activation_cache
from mechx.interop.mib import circuit_from_mib, scores_from_mib, to_mib
from mechx.patching.activations import attribution_patch, patch
from mechx.patching.lens import direct_attribution, logit_lens
from mechx.patching.paths import path_patch
from mechx.reports.explore import explore
from mechx.reports.report import Report, report
from mechx.results import load
from mechx.tasks.check import check_task
from mechx.tasks.task import Task
from mechx.training.check import check_influence
from mechx.training.index import GradientIndex
from mechx.training.infinigram import InfiniGram
from mechx.training.influence import influence
from mechx.training.search import TextIndex
from mechx.training.verbatim import verbatim
from mechx.views.explorer import Explorer

__all__ = [
    "Circuit",
    "Explorer",
    "GradientIndex",
    "InfiniGram",
    "MechxError",
    "Model",
    "Report",
    "Scores",
    "Task",
    "TextIndex",
    "acdc",
    "agreement",
    "assess",
    "attention",
    "attention_flow",
    "attention_rollout",
    "attribution_patch",
    "by_word",
    "check_influence",
    "check_self_explanation",
    "check_task",
    "circuit_from_mib",
    "compare_methods",
    "deletion_curve",
    "direct_attribution",
    "discover",
    "eap",
    "evaluate",
    "explain_all",
    "explore",
    "faithfulness",
    "gradient_x_input",
    "influence",
    "insertion_curve",
    "integrated_gradients",
    "lime",
    "load",
    "logit_lens",
    "multilevel",
    "necessity",
    "occlusion",
    "patch",
    "path_patch",
    "published_circuit",
    "report",
    "roc",
    "run_experiment",
    "saliency",
    "scores_from_mib",
    "shap",
    "side_by_side",
    "tasks",
    "to_activation_cache",
    "to_mib",
    "verbatim",
]

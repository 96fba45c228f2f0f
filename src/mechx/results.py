"""Reading back any saved result."""

from mechx import files
from mechx.circuits.circuit import Circuit
from mechx.core.scores import Scores
from mechx.errors import MechxError
from mechx.reports.report import Report

Result = Scores | Circuit | Report
FORMATS: dict[str, type[Result]] = {"mechx.scores": Scores, "mechx.circuit": Circuit, "mechx.report": Report}


def load(path: files.PathLike) -> Result:
    """The result that `.save` wrote to a .json file."""
    document = files.read_json(path)
    kind = document.get("format") if isinstance(document, dict) else None
    if not isinstance(kind, str) or kind not in FORMATS:
        raise MechxError(f"{path} is not a saved result. mechx.load reads the .json files that .save writes.")
    return FORMATS[kind].from_document(document, path)

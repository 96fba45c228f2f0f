"""The `mechx` command. A quick question is a small config, so its options are the function's own.

Imports wait inside the commands, so that `--help` answers at once.
"""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import mechx
from mechx.errors import MechxError, check_choice

app = typer.Typer(
    help="Why did the language model say that? Its parts, its input and its training data, each checked.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

TASKS = ("ioi", "greater_than", "induction")
ModelName = Annotated[str, Argument(help="A hub name or a folder.")]
Pairs = Annotated[str, Argument(help=f"A file of pairs, or one of {', '.join(TASKS)}.")]
Text = Annotated[str, Argument(help="The prompt, or the text to classify.")]
Target = Annotated[str | None, Option(help="A label or an answer. Without it, the model's own.")]
Foil = Annotated[str | None, Option(help="Explain the target against this.")]
Folder = Annotated[Path | None, Option(help="The folder for results. Without it, runs/NAME.")]
Outputs = Annotated[list[Path] | None, Option(help="A file to save the result as. May be repeated.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any other argument, as seed=1 or model.dtype=bfloat16."),
]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="mechx")
    except MechxError as error:
        sys.exit(f"mechx: {error}")


def _version(wanted: bool) -> None:
    if wanted:
        print(mechx.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    config: Annotated[Path, Argument(help="A YAML file.")],
    out: Folder = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="STEP.KEY=VALUE", help="Change one argument, or model=NAME."),
    ] = None,
) -> None:
    """Run a config. The same command resumes it."""
    _run_into(config, out or Path("runs", config.stem), _changes(settings))


@app.command()
def check(model: ModelName, pairs: Pairs, settings: Settings = None) -> None:
    """Show a task's tokens, and whether the model does it."""
    steps = {"task": _task(pairs), "check": {"call": "check_task"}}
    if not _ask(model, steps, _changes(settings, "task"))["check"].ok:
        raise typer.Exit(1)


@app.command()
def circuit(
    model: ModelName,
    pairs: Pairs,
    out: Folder = None,
    edges: Annotated[int | None, Option(help="The size for discover.  [default: 250]")] = None,
    threshold: Annotated[float | None, Option(help="Search with ACDC at this threshold instead.")] = None,
    held_out: Annotated[float, Option(help="The share of the pairs that is kept for testing.")] = 0.5,
    settings: Settings = None,
) -> None:
    """Find a circuit, test it on held-out pairs and draw it."""
    if edges is not None and threshold is not None:
        raise MechxError("Give --edges (discover) or --threshold (ACDC), not both.")
    search: dict[str, Any] = {"call": "acdc", "threshold": threshold}
    if threshold is None:
        search = {"call": "discover", "edges": 250 if edges is None else edges}
    steps = {
        "task": _task(pairs),
        "check": {"call": "check_task"},
        "parts": {"call": "task.split", "held_out": held_out, "save": []},
        "found": {**search, "task": {"step": "parts.0"}, "save": []},
        "circuit": {"call": "assess", "task": {"step": "parts.1"}, "circuit": {"step": "found"}},
        "explorer": {"call": "explore", "task": {"step": "parts.1"}},
    }
    _run_into(
        {"model": model, "steps": steps}, out or Path("runs", Path(pairs).stem), _changes(settings, "found")
    )


@app.command()
def explain(
    model: ModelName,
    text: Text,
    method: Annotated[
        str, Option(help="shap, occlusion, lime, integrated_gradients, multilevel, …")
    ] = "shap",
    target: Target = None,
    foil: Foil = None,
    units: Annotated[str | None, Option(help="token, word, sentence, …")] = None,
    out: Outputs = None,
    settings: Settings = None,
) -> None:
    """Show which parts of a text caused the output."""
    step = {"call": method, "text": text, **_given(target=target, foil=foil, units=units)}
    _ask(model, {"scores": step}, _changes(settings, "scores"), out)


@app.command()
def index(
    model: ModelName,
    corpus: Annotated[str, Argument(help="A file or a folder of training texts.")],
    folder: Annotated[str, Argument(help="Where the index goes.")],
    settings: Settings = None,
) -> None:
    """Index a corpus by its gradients. The same command resumes it."""
    step = {"call": "GradientIndex.build", "corpus": corpus, "path": folder}
    _ask(model, {"index": step}, _changes(settings, "index"))


@app.command()
def query(
    model: ModelName,
    folder: Annotated[str, Argument(help="An index of this model.")],
    text: Text,
    target: Annotated[str | None, Option(help="A label or an answer. Without it, the text itself.")] = None,
    foil: Foil = None,
    k: Annotated[int, Option("-k", help="How many examples.")] = 10,
    out: Outputs = None,
    settings: Settings = None,
) -> None:
    """Find the training examples behind a text."""
    steps = {
        "index": {"call": "GradientIndex", "path": folder},
        "scores": {"call": "index.query", "query": text, "k": k, "target": target, "foil": foil},
    }
    _ask(model, steps, _changes(settings, "scores"), out)


@app.command()
def report(
    model: ModelName,
    text: Text,
    target: Target = None,
    foil: Foil = None,
    index: Annotated[str | None, Option(help="An index of this model's training data.")] = None,
    out: Annotated[list[Path] | None, Option(help="An .html or .json file.  [default: report.html]")] = None,
    settings: Settings = None,
) -> None:
    """One page: the words, components and examples behind an answer."""
    if not out and Path("report.html").exists():
        raise MechxError("report.html exists. Name a file with --out, which may be that one.")
    step = {"call": "report", "text": text, "target": target, "foil": foil, "index": index}
    _ask(
        model,
        {"report": step},
        _changes(settings, "report"),
        out or [Path("report.html")],
        (".html", ".json"),
    )


@app.command()
def show(file: Annotated[Path, Argument(help="A saved result (.json).")]) -> None:
    """Print a saved result."""
    _print(mechx.load(file))


@app.command()
def draw(
    file: Annotated[Path, Argument(help="A saved result (.json).")],
    out: Annotated[list[Path], Argument(help="Files to write: .svg, .png, .pdf, .html, .dot or .csv.")],
    compare: Annotated[Path | None, Option(help="A second circuit, to compare in an .html explorer.")] = None,
) -> None:
    """Draw a saved result."""
    result: Any = mechx.load(file)
    if compare:
        other = mechx.load(compare)
        if not isinstance(result, mechx.Circuit) or not isinstance(other, mechx.Circuit):
            raise MechxError("--compare takes two circuits.")
        result = mechx.Explorer(result, other)
    _save(result, out)


def _task(pairs: str) -> dict[str, Any]:
    if Path(pairs).suffix:
        return {"call": "Task.from_file", "path": pairs, "save": []}
    check_choice("task", pairs, TASKS)
    return {"call": f"tasks.{pairs}", "save": []}


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _changes(settings: list[str] | None, step: str | None = None) -> dict[str, Any]:
    """A key that names no step belongs to `step`."""
    from mechx.experiment.notation import parse_setting

    pairs = map(parse_setting, settings or [])
    return {key if "." in key or not step else f"{step}.{key}": value for key, value in pairs}


def _run_into(config: Path | dict[str, Any], out: Path, changes: dict[str, Any]) -> None:
    outcome = mechx.run_experiment(
        config, out, changes=changes, show=lambda name, result: _print(result, name)
    )
    if outcome.table is not None:
        print(outcome.table.drop(columns="run").to_string(index=False))
    print(f"Results are in {out}")


def _ask(
    model: str,
    steps: dict[str, Any],
    changes: dict[str, Any],
    out: list[Path] | None = None,
    suffixes: tuple[str, ...] = (),
) -> Any:
    """Run steps without a folder; print the last one's result and save it."""
    from mechx.core.scores import SUFFIXES

    for path in out or []:
        check_choice("file type", path.suffix.lower(), suffixes or SUFFIXES)
    outcome = mechx.run_experiment({"model": model, "steps": steps}, changes=changes)
    result = outcome[list(steps)[-1]]
    _print(result)
    _save(result, out or [])
    return outcome


def _save(result: Any, paths: list[Path]) -> None:
    for path in paths:
        result.save(path)
        print(f"Wrote {path}")


def _print(result: Any, name: str = "") -> None:
    from rich.console import Console

    from mechx.views import view_of

    console = Console()
    if isinstance(result, mechx.Scores) and console.is_terminal and hasattr(view_of(result), "terminal"):
        console.print(view_of(result).terminal(result))
    if result is not None and not isinstance(result, mechx.Explorer):
        print(f"{name}: " * bool(name) + repr(result), flush=True)

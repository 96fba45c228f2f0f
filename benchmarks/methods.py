"""Every public method, through Python and through a config, on small and large inputs.

    python benchmarks/methods.py --sentences sst2.tsv --corpus wikitext.txt [CASE ...]

Each case runs in a process of its own. A peer that is not installed leaves its cell empty.
"""

import argparse
import inspect
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import Case, Job, cases
from harness import Timing, measure

import mechx
from mechx.tables import read_table

REPEAT_BELOW = 3  # seconds; a first call may import a library


def python_call(call: str, given: dict, results: dict, folder: Path):
    """The step of a config as a plain call, ready to run."""

    def value(item):
        if isinstance(item, list):
            return list(map(value, item))
        if isinstance(item, dict) and item.keys() & {"step", "out"}:
            return results[item["step"]] if "step" in item else folder / item["out"]
        return item

    owner, _, method = call.partition(".")
    function = getattr(results[owner], method) if method and owner in results else attrgetter(call)(mechx)
    parameters = inspect.signature(function).parameters
    arguments = {name: results[name] for name in ("model", "task") if name in parameters and name in results}
    arguments |= {"progress": False} if "progress" in parameters else {}
    return partial(function, **arguments, **{name: value(item) for name, item in given.items()})


def time_job(job: Job, results: dict, folder: Path) -> tuple[Timing, float | None]:
    """Its time, and its least work. A quick job that writes no file is timed again."""
    call = python_call(job.call, job.arguments, results, folder)
    for _ in range(2):
        with job.least(results) if job.least else nullcontext() as least:
            timing = measure(call)
        if timing.seconds > REPEAT_BELOW or "path" in job.arguments:
            break
    results[job.name] = timing.result
    return timing, least and least()


def time_peer(job: Job, results: dict, ours: float) -> str:
    try:
        name, seconds = job.peer(results, job.arguments) if job.peer else ("", 0)
    except ImportError as error:
        print(f"No peer for {job.call}: {error}", file=sys.stderr)
        return ""
    return name and f"{seconds / ours:,.{int(seconds < 100 * ours)}f}× {name}"


def time_config(case: Case, folder: Path) -> list[float]:
    """Each job as a step, with the caching and the files that `mechx run` gives it by default."""
    steps = {"loaded": {"call": "model.run", "texts": "a", "save": []}, **case.inputs}
    for number, job in enumerate([*case.jobs, None]):
        steps[f"clock{number}"] = {"call": {"import": "harness:clock"}, "label": number, "save": []}
        steps |= {job.name: {"call": job.call, **job.arguments}} if job else {}
    outcome = mechx.run_experiment({"model": case.model, "steps": steps}, folder, progress=False)
    return [outcome[f"clock{number + 1}"] - outcome[f"clock{number}"] for number in range(len(case.jobs))]


def run_case(case: Case, with_peers: bool) -> list[str]:
    """Peers go last, so that they add nothing to our peak memory."""
    results = {"model": mechx.Model(case.model)}
    results["model"].encode("a")  # the tokenizer is loaded at its first use
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        for name, spec in case.inputs.items():
            arguments = {key: value for key, value in spec.items() if key != "call"}
            results[name] = python_call(spec["call"], arguments, results, Path(first))()
        timings = [time_job(job, results, Path(first)) for job in case.jobs]
        as_config = time_config(case, Path(second)) if case.as_config else [None] * len(timings)
    rows = [f"| **{case.title}** |" + " |" * 5]
    for job, (timing, least), step_seconds in zip(case.jobs, timings, as_config, strict=True):
        cells = [
            ", ".join(filter(None, [f"`{job.call}`", job.shown])),
            in_seconds(timing.seconds),
            in_seconds(step_seconds) if step_seconds else "",
            f"{timing.seconds / least:.2f}" if least else "",
            time_peer(job, results, timing.seconds) if with_peers else "",
            f"{timing.peak_gb:.1f} GB",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def in_seconds(seconds: float) -> str:
    return f"{seconds:.{2 if seconds < 10 else 1}f} s"


def run_named(name: str, arguments: argparse.Namespace) -> list[str]:
    case = read_cases(arguments)[name]
    if arguments.jobs:
        case.jobs = [job for job in case.jobs if job.name in arguments.jobs]
    return run_case(case, not arguments.no_peers)


def read_cases(arguments: argparse.Namespace) -> dict[str, Case]:
    lines = arguments.corpus.read_text(encoding="utf-8").splitlines()
    sentences = [row.cells["text"] for row in read_table(arguments.sentences, ["text"], ["label"])]
    return cases(" ".join(line for line in lines if len(line) > 400)[50_000:], sentences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="names from cases.py; all by default")
    parser.add_argument("--sentences", type=Path, required=True, help="a sample of SST-2, with a text column")
    parser.add_argument("--corpus", type=Path, required=True, help="prose, such as WikiText-2")
    parser.add_argument("--jobs", nargs="+", help="only these, which must include any that they need")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    print("| job | Python | config | ÷ least work | peer ÷ ours | peak memory |\n" + "|---" * 6 + "|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.cases or read_cases(arguments):
            print(*pool.submit(run_named, name, arguments).result(), sep="\n", flush=True)


if __name__ == "__main__":
    main()

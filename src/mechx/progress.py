"""The progress bar of long jobs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_EVERY_SECONDS = 30


@contextmanager
def progress_bar(title: str, total: float | None, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount=1, note="", total=None)`. Logs get a line now and then in place of a bar."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}", markup=False))
    bar = Progress(*columns, console=console, transient=True, disable=not (show and live))
    job = bar.add_task(title, total=total, note="")
    logged = time.monotonic()

    def advance(amount: float = 1, note: str = "", total: float | None = None) -> None:
        nonlocal logged
        bar.update(job, advance=amount, note=note, total=total)
        if show and not live and time.monotonic() - logged > LOG_EVERY_SECONDS:
            logged, state = time.monotonic(), bar.tasks[0]
            left = f", {state.time_remaining:.0f} s left" if state.time_remaining else ""
            print(f"{title}: {state.percentage:.0f}%{left}. {note}".strip(), file=sys.stderr, flush=True)

    with bar:
        yield advance

"""Timing, peak memory and the table that every benchmark prints."""

import gc
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch


@dataclass
class Timing:
    seconds: float
    peak_gb: float  # of the whole process, model included; of the GPU when one is in use
    result: Any


def measure(job: Callable[[], Any], repeats: int = 1) -> Timing:
    """The median time of `repeats` calls, and the most memory held during them."""
    gc.collect()
    on_gpu = torch.cuda.is_initialized()
    process, done = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    times = []
    try:
        for _ in range(repeats):
            start = time.perf_counter()
            result = job()
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    finally:
        done.set()
    return Timing(
        statistics.median(times), (torch.cuda.max_memory_allocated() if on_gpu else peak) / 1e9, result
    )


def clock(label: int) -> float:
    """As a step of a config. The label keeps it from being taken for another step."""
    return time.perf_counter()


def header() -> None:
    print(
        "| job | time | ÷ plain pass | ÷ least work | peer ÷ ours | peak memory | note |\n" + "|---" * 7 + "|"
    )


def row(
    job: str,
    ours: Timing,
    plain: float | None = None,
    least: float | None = None,
    peer: float | None = None,
    note: str = "",
) -> None:
    """One line of the table. The others are seconds from the same run.

    `plain` is one bare `transformers` pass, `least` the model work that the method cannot avoid,
    on mechx's own kernels, and `peer` the fastest other library.
    """
    cells = [
        job,
        f"{ours.seconds:.3g} s",
        f"{ours.seconds / plain:.3g}" if plain else "",
        f"{ours.seconds / least:.2f}" if least else "",
        f"{peer / ours.seconds:.1f}×" if peer else "",
        f"{ours.peak_gb:.1f} GB",
        note,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)

"""Timing and reporting."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path


def seconds(task: Callable[[], object]) -> float:
    began = time.perf_counter()
    task()
    return time.perf_counter() - began


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Under the working directory, since the system's temporary one may be in RAM."""
    Path("build").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="bench-", dir="build")


def drop_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def report(
    name: str,
    ours: float,
    unit: str,
    baseline: tuple[str, float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print `ours` beside the baseline, with their ratio and the target for that ratio."""
    baseline_name, theirs = baseline
    ratio, verdict = ours / theirs, ""
    if at_least is not None:
        verdict = f">= {at_least:.3g}x  {'met' if ratio >= at_least else 'MISSED'}"
    elif at_most is not None:
        verdict = f"<= {at_most:.3g}x  {'met' if ratio <= at_most else 'MISSED'}"
    figures = f"{ours:>8.4g} {unit:<5} {baseline_name:>27} {theirs:<7.4g}"
    print(f"  {name:<31}{figures} {ratio:>6.3g}x  {verdict}", flush=True)

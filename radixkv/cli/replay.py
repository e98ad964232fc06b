"""Replay a trace, to see what hit rate each capacity and policy would get."""

import argparse
import json
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from radixkv.core.settings import POLICIES, one_of, parse_count
from radixkv.core.sizes import format_size, parse_size
from radixkv.insight.replay.readers import Reader, trace_files
from radixkv.insight.replay.trace import Prompt, Trace

_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("traces", nargs="+", type=Path, metavar="TRACE", help="a file, or a folder of them")
    add("--capacity-tokens", metavar="N[,N...]", help="such as 500k,2M (six that suit the trace)")
    add("--policy", default=",".join(POLICIES), help="one or more (%(default)s)")
    add("--block-tokens", metavar="N", help="512 for Mooncake's format, and 16 for chats")
    add("--model", help="gives sizes in bytes, and tokenizes chats")
    add("--host-tokens", metavar="N", help="RAM before each capacity, which is then a disk's")
    add("--disk-write-budget", metavar="SIZE", help="the most that that disk takes in a day")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", nargs="?", const="replay.png", metavar="FILE", help="draw it (%(const)s)")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    from radixkv.insight.replay.study import study

    logging.basicConfig(format="radixkv replay: %(message)s")
    capacities = [_tokens(n, "--capacity-tokens") for n in _listed(arguments.capacity_tokens)]
    policies = [one_of(*POLICIES)(name, "--policy") for name in _listed(arguments.policy)]
    host_tokens = arguments.host_tokens and _tokens(arguments.host_tokens, "--host-tokens")
    block_tokens = arguments.block_tokens and parse_count(arguments.block_tokens, "--block-tokens")
    budget = arguments.disk_write_budget and parse_size(arguments.disk_write_budget, "the budget")
    if arguments.plot and Path(arguments.plot).suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in {' or '.join(_PICTURES)}, not be {arguments.plot}")
    model = None
    if arguments.model:
        from radixkv.engine_adapter.model_facts import ModelFacts

        model = ModelFacts(arguments.model)

    def track(trace: Trace, name: str) -> Iterator[Prompt]:
        if not console.is_terminal and len(trace) > 100_000:
            console.print(f"replaying {name}")
        bar.reset(task, description=name)
        yield from bar.track(trace, task_id=task)

    reader, console = (
        Reader(block_tokens, model.chat_prompt if model else None),
        Console(stderr=True),
    )
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with bar, tempfile.TemporaryFile() as spool:
        trace, task = Trace(spool), bar.add_task("reading")
        for path in bar.track(trace_files(arguments.traces), task_id=task):
            for source in reader.sources(path):
                trace.add(source)
        if not trace.prompt_tokens:
            raise ValueError("the trace has no tokens")
        token_bytes = model.token_bytes if model else reader.token_bytes
        if budget and not (host_tokens and token_bytes and trace.duration_s):
            raise ValueError(
                "--disk-write-budget needs --host-tokens, --model and a trace with times"
            )
        found = study(
            trace,
            capacities,
            policies or POLICIES,
            track,
            token_bytes=token_bytes,
            host_tokens=host_tokens,
            disk_write_budget=budget,
        )
    print(json.dumps(found) if arguments.json else "\n".join(_table(found)))
    if arguments.plot:
        from radixkv.insight.replay.plot import plot

        plot(found, Path(arguments.plot))
        print(f"Drew {arguments.plot}.", file=sys.stderr)
    return 0


def _listed(text: str | None) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(","))) if text else []


def _tokens(text: str, name: str) -> int:
    """A leading zero is refused, since it shows that commas were meant to group digits."""
    found = re.fullmatch(r"([1-9][0-9_]{0,14}(?:\.[0-9]+)?)([kMG]?)", text.replace("K", "k"))
    if found is None:
        raise ValueError(f"{name} must be a count such as 2048000 or 2M, not {text!r}")
    return int(Decimal(found[1]) * 1000 ** ("", "k", "M", "G").index(found[2]))


def _table(found: dict[str, Any]) -> Iterator[str]:
    span = f" over {found['duration_s'] / 3600:.3g} h" if found["duration_s"] else ""
    yield f"{found['requests']:,} requests{span}, with {found['prompt_tokens']:,} prompt tokens."
    yield f"The ceiling, with endless room, is {found['ceiling']:.2%}.\n"
    rows = [_row(result, found["prompt_tokens"]) for result in found["results"]]
    rows.insert(0, {name: name for name in rows[0]})
    widths = {name: max(len(row[name]) for row in rows) for name in rows[0]}
    for row in rows:
        cells = (t if n == "misses" else t.rjust(widths[n]) for n, t in row.items())
        yield "  ".join(cells)


def _row(result: dict[str, Any], prompt_tokens: int) -> dict[str, str]:
    row = {"tokens": f"{result['capacity_tokens']:,}"}
    if result["capacity_bytes"] is not None:
        row["size"] = format_size(result["capacity_bytes"])
    row["policy"] = result["policy"]
    row |= {"hit rate": f"{result['hit_rate']:.2%}", "optimum": f"{result['optimum']:.2%}"}
    if result["written_bytes_per_day"] is not None:
        row["written a day"] = format_size(result["written_bytes_per_day"])
    elif result["written_tokens_per_day"] is not None:
        row["tokens written a day"] = f"{result['written_tokens_per_day']:,}"
    if (misses := result["miss_tokens"]) is not None:
        row["misses"] = ", ".join(f"{why} {n / prompt_tokens:.1%}" for why, n in misses.items())
    return row

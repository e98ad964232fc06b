"""Check every block of a disk tier that no store has open."""

import argparse
from dataclasses import astuple
from pathlib import Path

from radixkv.tiers.disk.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("disk_path", type=Path, help="the disk tier's folder")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("Verifying", total=None)
        found = verify(
            arguments.disk_path, lambda done, total: bar.update(task, completed=done, total=total)
        )
    good, damaged, unreachable = astuple(found)
    print(f"{good:,} good blocks, {damaged:,} damaged, {unreachable:,} unreachable.")
    if damaged or unreachable:
        print("A store will not serve these: it drops them, and saving again repairs them.")
        return 1
    return 0

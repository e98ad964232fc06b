"""Check every block of a disk tier that no store has open."""

import argparse
from dataclasses import astuple
from pathlib import Path

from radixkv.tiers.codecs import Cipher
from radixkv.tiers.disk.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("disk_path", type=Path, nargs="+", help="the folder on each drive")
    parser.add_argument("--key-file", type=Path, metavar="FILE", help="the key, if it has one")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    cipher = Cipher.from_file(arguments.key_file) if arguments.key_file else None
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    console = Console(stderr=True)
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Verifying", total=None)
        found = verify(
            arguments.disk_path,
            cipher,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
    good, damaged, unreachable, orphaned = astuple(found)
    print(f"{good:,} good blocks, {damaged:,} damaged, {unreachable:,} unreachable.")
    if orphaned:
        print(f"{orphaned:,} of them follow a block that is on none of these drives.")
    if damaged or unreachable:
        print("A store will not serve these: it drops them, and saving again repairs them.")
        return 1
    return 0

"""A sidecar in a process of its own."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bench.measure import scratch_folder


@contextmanager
def sidecar(*flags: object) -> Iterator[list[str]]:
    """Yield its Unix and TCP addresses once it is ready."""
    with scratch_folder() as folder:
        command = [sys.executable, "-m", "radixkv", "sidecar", f"--listen=unix:{folder}/s"]
        command += map(str, flags)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = process.stderr.readline()
                yield re.search(r"ready on (.*) with", line)[1].split(" and ")
            finally:
                process.terminate()

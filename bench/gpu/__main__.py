"""Runs the GPU's tests and benchmarks in parts, and writes one report.

Each part has a process to itself and a time limit. One that fails or hangs does not stop the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PARTS = (
    "machine",
    "kernel_tests",
    "model_tests",
    "decoder_tests",
    "decoding",
    "transfer",
    "from_ram",
    "from_disk",
)
LIMIT_S = 300


def run_part(command: list[str], report: Path, limit_s: float) -> str:
    """Its output goes straight into the report, so that what it measured survives its end."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment["NVIDIA_TF32_OVERRIDE"] = "0"  # The tests expect all the bits of float32.
    with report.open("a") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, process_group=0
        )
    try:
        return "FAILED" if process.wait(limit_s) else "ok"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        with suppress(ProcessLookupError):  # Its children may hold the GPU's memory too.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_parts(commands: dict[str, list[str]], report: Path, limit_s: float) -> bool:
    """Add to the report, so that parts can be run a few at a time. True if all of them passed."""
    report.parent.mkdir(parents=True, exist_ok=True)

    def write(text: str) -> None:
        with report.open("a") as file:
            file.write(text)

    write("")
    verdicts = {}
    for name, command in commands.items():
        start, began = report.stat().st_size, time.monotonic()
        write(f"\n== {name}, {time.strftime('%Y-%m-%d %H:%M')}\n")
        verdicts[name] = run_part(command, report, limit_s)
        write(f"== {name}: {verdicts[name]}, in {time.monotonic() - began:.0f} s\n")
        print(report.read_bytes()[start:].decode(errors="replace"), end="", flush=True)
    failed = [name for name, verdict in verdicts.items() if verdict != "ok"]
    print(f"\nFailed: {', '.join(failed) or 'none'}. The report is {report}.")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.txt"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}. There are {', '.join(PARTS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the part ends too.
    flags = ["--rehearse"] * arguments.rehearse
    commands = {
        name: [sys.executable, "-m", "bench.gpu.parts", name, *flags]
        for name in arguments.parts or PARTS
    }
    return int(not run_parts(commands, arguments.report, LIMIT_S))


if __name__ == "__main__":
    sys.exit(main())

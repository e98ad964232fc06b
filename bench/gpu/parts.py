"""Runs one part in this process: `python -m bench.gpu.parts PART [--rehearse]`."""

import logging
import os
import platform
import sys
from importlib.metadata import version

import pytest
import torch

from bench.gpu import decoding, first_token, transfer
from bench.gpu.model import ON_A_GPU, REHEARSAL, Setup

MOST_WORKERS = 16
DECODER_BEHAVIOUR = (
    *("batching", "deletions", "drafts", "generating", "grammars", "logit_rules"),
    *("resume_points", "time_slices", "windows"),
)
"""Tests that hold on any device."""


def describe_machine(setup: Setup) -> None:
    libraries = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "numpy"))
    print(f"  Python {platform.python_version()}, {', '.join(libraries)}")
    if setup.device == "cpu":
        print("  A rehearsal on the CPU with a tiny model. Its figures mean nothing.")
    elif torch.cuda.is_available():
        print(f"  {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    else:
        sys.exit("there is no CUDA device. --rehearse runs on the CPU")


def run_tests(setup: Setup, paths: list[str], marks: str = "gpu") -> None:
    """A rehearsal runs their other cases, among them Triton's interpreter and its compiler."""
    marks = marks if setup.device == "cuda" else "not gpu and not long"
    options = ["-m", f"{marks} and not download", "-q", "--tb=short", "-p", "no:cacheprovider"]
    options += ["--numprocesses=logical", f"--maxprocesses={MOST_WORKERS}", "--dist=worksteal"]
    os.environ["OMP_NUM_THREADS"] = "1"  # Each worker has a core.
    sys.exit(pytest.main([*options, f"--decoder-device={setup.device}", *paths]))


def decoder_tests(*names: str) -> list[str]:
    return [f"tests/decoder/test_{name}.py" for name in names]


def run(part: str, setup: Setup) -> None:
    match part:
        case "machine":
            describe_machine(setup)
        case "kernel_tests":
            kernels = ("attention", "attention_kernels", "recurrent_kernels", "sampling")
            run_tests(setup, ["tests/transfer", *decoder_tests(*kernels)])
        case "model_tests":
            adapter = "tests/engine_adapter/test_transformers.py"
            run_tests(setup, [adapter, *decoder_tests("families", "cuda_step")])
        case "decoder_tests":
            run_tests(setup, decoder_tests(*DECODER_BEHAVIOUR), marks="not gpu")
        case "transfer":
            transfer.main(torch.device(setup.device), setup.transfer_bytes)
        case "decoding":
            decoding.main(setup)
        case "from_ram":
            first_token.main(setup, setup.long_tokens, with_disk=False)
        case "from_disk":
            first_token.main(setup, setup.short_tokens, with_disk=True)
        case _:
            sys.exit(f"there is no part {part!r}")


def run_without_warnings(part: str, setup: Setup) -> None:
    """Every fallback warns, and then the figures are not those of the tuned path."""
    warnings: list[logging.LogRecord] = []
    handler, logger = logging.StreamHandler(), logging.getLogger("radixkv")
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: warnings.append(record) or True)
    logger.addHandler(handler)
    try:
        run(part, setup)
    finally:
        logger.removeHandler(handler)
    if warnings:
        sys.exit(f"these figures are of a fallback: {warnings[0].getMessage()}")


if __name__ == "__main__":
    run_without_warnings(sys.argv[1], REHEARSAL if "--rehearse" in sys.argv else ON_A_GPU)

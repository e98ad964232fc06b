import re
import sys

import pytest
import torch

from bench.gpu import parts
from bench.gpu import transfer as gpu_transfer
from bench.gpu.__main__ import PARTS, run_parts
from bench.gpu.model import REHEARSAL
from radixkv.transfer.pages import Pages

pytestmark = pytest.mark.long

SIZE = 4 * gpu_transfer.BLOCK_BYTES
TRANSFERS = [
    f"{copy}, {case}.*pinned copy to {side}.*>= 0.85x"
    for case in ("embedded", "through a sidecar", "as float8")
    for copy, side in (("load", "device"), ("save", "host"))
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_reports_both_directions_against_the_target(device, capsys):
    gpu_transfer.main(torch.device(device), SIZE, rounds=1)
    for pattern, line in zip(TRANSFERS, capsys.readouterr().out.splitlines(), strict=True):
        assert re.search(pattern, line)


@pytest.mark.parametrize("copy", ["read", "write"])
def test_it_notices_a_copy_that_moves_nothing(open_store, monkeypatch, copy):
    monkeypatch.setattr(Pages, copy, lambda *_: None)
    with pytest.raises(AssertionError, match="bytes differ"):
        gpu_transfer.rates(open_store(SIZE, None), torch.device("cpu"), SIZE, rounds=1)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("machine", ["torch", "rehearsal"]),
        ("decoding", ["step", "reading the weights once.*>= 0.6x", "32 on 1,024.*<= 1.5x"]),
        ("transfer", TRANSFERS),
        ("from_ram", ["1,024 tokens, cold", "host hit.*>= 10x", "device hit[^>]*$"]),
        ("from_disk", ["64 tokens, cold", *(f"{t} hit[^>]*$" for t in ("disk", "host", "device"))]),
    ],
)
def test_each_benchmark_rehearses(tmp_path, monkeypatch, capsys, part, expected):
    assert part in PARTS
    monkeypatch.chdir(tmp_path)
    parts.run_without_warnings(part, REHEARSAL)
    for pattern, line in zip(expected, capsys.readouterr().out.splitlines(), strict=True):
        assert re.search(pattern, line)


def test_a_part_that_fell_back_prints_its_figures_and_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="of a fallback: running the plain step"):
        parts.run_without_warnings("decoding", REHEARSAL)
    assert "reading the weights once" in capsys.readouterr().out


def test_a_part_that_fails_or_hangs_stops_no_other_and_keeps_its_output(tmp_path, capsys):
    scripts = {"a": "echo 1; exit 3", "b": "echo 2; sleep 600", "c": "echo 3"}
    commands = {name: ["sh", "-c", script] for name, script in scripts.items()}
    assert not run_parts(commands, report := tmp_path / "new" / "report.txt", limit_s=2)
    assert run_parts({"d": [sys.executable, "-c", "print(4)"]}, report, limit_s=60)
    assert re.findall(r"(\d)\n== (\w): (.*), in", report.read_text()) == [
        ("1", "a", "FAILED"),
        ("2", "b", "FAILED: out of time"),
        ("3", "c", "ok"),
        ("4", "d", "ok"),
    ]
    assert "Failed: a, b." in capsys.readouterr().out

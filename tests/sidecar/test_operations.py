"""Starting, stopping and looking after a sidecar."""

import json
import os
import re
import resource
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

import radixkv
from radixkv.cli import main
from tests.helpers import BLOCK, Engine, prompt
from tests.processes import command

TOKENS = prompt(1, 100)


def failure(*flags):
    run = subprocess.run(command("sidecar", *flags), capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    return run.stderr


@pytest.fixture
def flags(socket_path, folder):
    sizes = ("--host-size", "4MiB", "--disk-size", "8MiB")
    return ("--listen", f"unix:{socket_path}", "--disk-path", folder, *sizes)


def test_sigterm_flushes_and_removes_the_sockets(start_sidecar, connect, flags, socket_path):
    sidecar = start_sidecar(*flags, "--listen", "127.0.0.1:0")
    assert [Engine(connect(address)).save(TOKENS) for address in sidecar.addresses] == [100, 100]
    assert sidecar.terminate() == 0
    assert not [path for path in socket_path.parent.iterdir() if path.is_socket()]
    sidecar.start()
    assert Engine(connect(sidecar.addresses[0])).load(TOKENS) == {"disk": 100}


def test_it_is_private_and_loads_neither_torch_nor_arrow(start_sidecar, flags, socket_path):
    sidecar = start_sidecar(*flags, umask=0)
    assert [path.stat().st_mode & 0o777 for path in socket_path.parent.iterdir()] == [0o600] * 3
    libraries = Path(f"/proc/{sidecar.process.pid}/maps").read_text()
    assert "memfd:radixkv-arena" in libraries
    assert not re.search("libtorch|libarrow|/dev/shm", libraries)


def test_a_live_address_is_never_taken_over(start_sidecar, connect, address):
    start_sidecar("--listen", address, "--host-size", "1MiB")
    assert f"cannot listen on {address}" in failure("--listen", address, "--host-size", "1MiB")
    assert Engine(connect(address)).save(TOKENS) == 100


def test_a_socket_s_path_is_not_a_url(start_sidecar, connect, socket_path):
    address = f"unix:{socket_path.parent}/a #?%20é/kv.sock"
    start_sidecar("--listen", address, "--host-size", "1MiB")
    assert Engine(connect(address)).save(TOKENS) == 100


def test_only_a_stale_socket_is_replaced(start_sidecar, flags, socket_path):
    socket_path.write_text("precious")
    assert "is not a socket" in failure(*flags)
    assert socket_path.read_text() == "precious"
    socket_path.unlink()
    with socket.create_server(str(socket_path), family=socket.AF_UNIX):
        assert "another program" in failure(*flags)
    start_sidecar(*flags)


def test_it_needs_only_the_socket_s_folder_in_common(start_sidecar, connect, flags, monkeypatch):
    unshare = ["unshare", "--map-root-user", "--ipc", "--net", "--mount", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("this system does not allow new namespaces")
    monkeypatch.setattr("tests.processes.command", lambda *a: [*unshare, *command(*a)])
    engine = Engine(connect(start_sidecar(*flags).addresses[0]))
    assert engine.save(TOKENS) == 100
    assert engine.load(TOKENS) == {"host": 100}


def test_health_and_json_logs(start_sidecar, connect, flags):
    sidecar = start_sidecar(*flags, "--http", "127.0.0.1:0", "--log-format", "json")
    url = re.search(r"http://\S+/health", sidecar.log)[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert json.load(opener.open(url)) == {"status": "ok", "disk_problem": None}

    store = connect(sidecar.addresses[0])
    Engine(store).save(TOKENS, salt="tenant-name")
    store.clear(salt="tenant-name")
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (10 * BLOCK, 10 * BLOCK))
    Engine(store).save(TOKENS)
    with pytest.raises(radixkv.DiskError, match="File too large"):
        store.flush()
    assert json.load(opener.open(url)) == {"status": "degraded", "disk_problem": "File too large"}
    assert sidecar.terminate() == 0
    lines = [json.loads(line) for line in sidecar.log.splitlines()]
    assert {line["level"] for line in lines} == {"INFO", "WARNING"}
    assert "tenant-name" not in sidecar.log


def test_stats_clear_and_verify(start_sidecar, connect, flags, folder, capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    sidecar = start_sidecar(*flags)
    at = ("--store", sidecar.addresses[0])
    with connect(sidecar.addresses[0]) as store:
        for salt in "ab":
            Engine(store).save(TOKENS, salt=salt)
    assert json.loads(run("stats", *at, "--json"))["disk"]["used_bytes"] == 200 * BLOCK
    assert re.search(r"capacity +4 MiB +8 MiB", run("stats", *at))
    assert "say what to clear" in run("clear", *at, status=1)
    assert "given 2 times" in run("clear", *at, "--salt", "a", "--salt", "b", status=1)
    assert "name that the engine logged" in run("clear", *at, "--model", "another")
    assert "Cleared 100 blocks" in run("clear", *at, "--salt", "b")
    assert "in use" in run("verify", folder, status=1)
    sidecar.kill()
    assert "the sidecar at" in run("stats", *at, status=1)

    assert "100 good blocks, 0 damaged, 0 unreachable" in run("verify", folder)
    with (folder / "radixkv.slots").open("r+b") as file:
        for block in (3, 4, 50):
            os.pwrite(file.fileno(), b"damage", block * BLOCK)
        file.truncate(90 * BLOCK)
    assert "87 good blocks, 3 damaged, 10 unreachable" in run("verify", folder, status=1)
    (folder / "radixkv.index" / "CURRENT").unlink()
    assert "index in" in run("verify", folder, status=1)
    assert "does not hold a disk tier" in run("verify", folder / "absent", status=1)
    assert not (folder / "absent").exists()

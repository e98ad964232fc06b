import socket
from itertools import count

import pytest

import radixkv
from tests.processes import ServerProcess


@pytest.fixture
def start_sidecar(tmp_path, cleanup):
    logs = (tmp_path / f"sidecar{n}.log" for n in count())

    def start_sidecar(*flags, **popen):
        sidecar = ServerProcess(next(logs), "sidecar", *flags, **popen)
        cleanup.callback(sidecar.kill)
        return sidecar

    return start_sidecar


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(params=["local", "remote"])
def address(request, socket_path, free_port):
    return f"unix:{socket_path}" if request.param == "local" else f"127.0.0.1:{free_port}"


@pytest.fixture
def connect(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(
        radixkv.connect(*arguments, **options)
    )

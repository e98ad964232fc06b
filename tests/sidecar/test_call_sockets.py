"""Calls that bypass gRPC: how many there are, their order, and what is refused."""

import math
import os
import socket
import struct
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from grpc import StatusCode

import radixkv
from radixkv.config.sidecar import SidecarSettings
from radixkv.sidecar import frames, limits, protocol
from radixkv.sidecar.client import control
from radixkv.sidecar.client.arena_socket import MappedArena
from radixkv.sidecar.client.endpoint import Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.generated.sidecar_pb2_grpc import SidecarStub
from radixkv.sidecar.server.service import Service
from radixkv.sidecar.server.sidecar import Sidecar
from tests.helpers import Engine, prompt, wait_until
from tests.processes import PATIENCE_S

TOKEN = "s3cret"
TOKENS, IDS = list(range(64)), range(4)
HELLO = pb.Call(method="Hello", authorization=f"Bearer {TOKEN}")


@pytest.fixture
def sidecar(socket_path, cleanup):
    settings = SidecarSettings.parse(listen=f"unix:{socket_path}", host_size="1MiB", token=TOKEN)
    return cleanup.enter_context(Sidecar(settings))


@pytest.fixture
def store(sidecar, connect):
    return connect(str(sidecar.addresses[0]), token=TOKEN, timeout_s=PATIENCE_S)


@pytest.fixture
def cache(store):
    return store.attach([torch.ones(4, 4096, dtype=torch.uint8)], "model", count_loads=False)


@pytest.fixture
def calls(monkeypatch):
    """Each method that the sidecar runs, and whether it came by a call socket."""
    calls, real = [], Service.call

    def call(service, method, request):
        calls.append((method, threading.current_thread().name == "radixkv-call-socket"))
        return real(service, method, request)

    monkeypatch.setattr(Service, "call", call)
    return calls


@pytest.fixture
def arena(sidecar, cleanup):
    return cleanup.enter_context(closing(MappedArena(sidecar.addresses[0].arena_path, PATIENCE_S)))


@pytest.fixture
def open_socket(arena, cleanup):
    def open_socket():
        connection, far_end = socket.socketpair()
        with far_end:
            arena.hand_over(far_end)
        assert answer(cleanup.enter_context(connection)).code() == StatusCode.OK
        return connection

    return open_socket


def answer(connection):
    message = frames.receive(connection, time.monotonic() + PATIENCE_S)
    return protocol.decode_refusal(pb.Answer.FromString(message))


def ask(connection, message):
    frames.send(connection, message if isinstance(message, bytes) else message.SerializeToString())
    return answer(connection)


def test_a_request_is_six_calls_and_none_by_grpc(request, monkeypatch):
    monkeypatch.setattr("radixkv.sidecar.client.connection.POLL_S", 3600)  # It sends names too.
    cache, calls = map(request.getfixturevalue, ("cache", "calls"))
    for tokens in (TOKENS, TOKENS[::-1]):
        assert cache.save(tokens, IDS) == cache.lookup(tokens).tokens == 64
        assert cache.report(tokens, radixkv.Outcome(cache.load(tokens, IDS))).result()
    methods = ["Begin", "Advance", "Lookup", "Begin", "Advance", "Report"]
    assert calls == [(method, True) for method in ["AddNames", *methods, *methods]]


def test_a_load_does_not_wait_for_its_release_but_later_calls_do(cache, store, monkeypatch):
    cache.save(TOKENS, IDS)
    may_release, real = threading.Event(), Service.Advance
    monkeypatch.setattr(Service, "Advance", lambda *a: may_release.wait(PATIENCE_S) and real(*a))
    for later_call in (store.stats, lambda: cache.lookup(TOKENS)):
        may_release.clear()
        assert cache.load(TOKENS, IDS).tokens == 64
        threading.Timer(0.1, may_release.set).start()
        later_call()
        assert may_release.is_set()
    stats = store.stats()
    assert (stats.pins, stats.faults.dropped_loads) == (0, 0)


@pytest.mark.parametrize("limit", ["MAX_CALL_SOCKETS", "CALL_SOCKETS_PER_CLIENT"])
def test_calls_that_find_no_socket_go_by_grpc(request, monkeypatch, calls, caplog, limit):
    monkeypatch.setattr(limits, limit, 0)
    cache = request.getfixturevalue("cache")
    for _ in range(10):
        assert cache.save(TOKENS, IDS) == cache.load(TOKENS, IDS).tokens == 64
    assert not any(by_socket for _, by_socket in calls)
    assert not caplog.records


def test_a_late_answer_is_not_taken_for_the_next_call_s(store, monkeypatch):
    engine = Engine(store)
    assert engine.save(prompt(1, 4)) == 4
    may_answer = threading.Event()
    monkeypatch.setattr(Service, "Report", lambda *_: may_answer.wait(PATIENCE_S) and pb.Miss())
    with monkeypatch.context() as briefly:  # A loaded machine may delay the other calls too.
        connection = store._backend._reconnector._connection
        briefly.setattr(connection, "_endpoint", replace(connection._endpoint, timeout_s=0.1))
        miss = engine.cache.report(prompt(2, 4), radixkv.Outcome(radixkv.Hit())).result()
    assert miss.reason == "unavailable"
    may_answer.set()
    assert engine.lookup(prompt(1, 4)) == {"host": 4}


def test_bad_calls_get_a_status_and_the_socket_goes_on(open_socket):
    connection, allowed = open_socket(), {"authorization": HELLO.authorization}
    for message, code in [
        (pb.Call(method="Hello"), StatusCode.UNAUTHENTICATED),
        (pb.Call(method="Clear", authorization="Bearer wrong"), StatusCode.UNAUTHENTICATED),
        (pb.Call(method="grpc_handler", **allowed), StatusCode.UNIMPLEMENTED),
        (pb.Call(method="Begin", **allowed), StatusCode.INVALID_ARGUMENT),
        (pb.Call(method="Lookup", request=b"\xff", **allowed), StatusCode.INTERNAL),
        (b"\xff", StatusCode.INTERNAL),
        (bytes(limits.MAX_MESSAGE_BYTES + 1), StatusCode.RESOURCE_EXHAUSTED),
        (HELLO, StatusCode.OK),
    ]:
        assert ask(connection, message).code() == code


def test_what_is_not_a_call_socket_costs_its_client_nothing(arena, open_socket, sidecar):
    with Path(os.devnull).open() as file:
        arena.hand_over(file)
    arena._socket.send(b"a byte without a socket")
    assert ask(open_socket(), HELLO).code() == StatusCode.OK
    assert sidecar._leases._mapped_clients == {arena.client}


def test_stalled_messages_shut_out_only_large_ones_and_only_for_a_while(
    sidecar, open_socket, monkeypatch
):
    size = 4 * limits.SMALL_MESSAGE_BYTES
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", 2 * size)
    monkeypatch.setattr(limits, "MESSAGE_ARRIVAL_S", PATIENCE_S)
    large = pb.Call(
        method="Stats", request=pb.ClearRequest(salt=bytes(size // 2)).SerializeToString()
    )
    large.authorization = HELLO.authorization
    first, second, other = (open_socket() for _ in range(3))
    for stalled in (first, second):
        stalled.sendall(struct.pack("<I", size))
    wait_until(lambda: sidecar._budget._taken_bytes == 2 * size)
    assert "messages in flight" in ask(other, large).details()
    assert ask(other, HELLO).code() == StatusCode.OK

    first.close()
    wait_until(lambda: ask(other, large).code() == StatusCode.OK)
    monkeypatch.setattr(limits, "MESSAGE_ARRIVAL_S", 0.1)
    other.sendall(struct.pack("<I", size))
    assert other.recv(1) == b""
    assert sidecar._budget._taken_bytes == size


def test_control_calls_share_a_channel_unless_it_has_long_been_idle(cache, store, monkeypatch):
    monkeypatch.setattr(control, "MAX_IDLE_S", math.inf)
    opened, real = [], Endpoint.open_channel
    monkeypatch.setattr(
        Endpoint, "open_channel", lambda self: opened.append(real(self)) or opened[-1]
    )
    cache.save(TOKENS, IDS)
    for _ in range(3):
        assert cache.retain(TOKENS, 1) == cache.prefetch(TOKENS).tokens == 64
        store.flush()
        assert store.stats().host.stored_blocks == 4
    assert len(opened) == 1
    monkeypatch.setattr(control, "MAX_IDLE_S", 0)
    store.stats()
    assert len(opened) == 2
    with pytest.raises(ValueError, match="closed channel"):
        SidecarStub(opened[0]).Hello(pb.HelloRequest())

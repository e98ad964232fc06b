"""A byte that picks the settings, and then requests: each a byte for its method, and a message.

Ids are random, so a single byte in place of one stands for the client or lease of that number.
Each goes in a `Call`, as on a call socket. After the byte `RAW_CALL`, the message is that `Call`.
"""

import json
import math
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import shake_128
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from google.protobuf.message import DecodeError

from radixkv.config.settings import ServerSettings
from radixkv.core.outcome import TIERS
from radixkv.metrics import collector, request_log
from radixkv.replay.readers import Reader
from radixkv.sidecar import limits, protocol
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.server import call_sockets
from radixkv.sidecar.server.budget import MessageBudget
from radixkv.sidecar.server.leases import LeaseTable
from radixkv.sidecar.server.service import Service
from radixkv.store.clears import ClearLog
from radixkv.store.local import LocalBackend
from radixkv.tiers import deadlines
from radixkv.web.operator_routes import OperatorRoutes
from tests.fuzz.targets import FLOATS, INTEGERS, join, split
from tests.invariants import check_ledger, check_settled

METHODS = list(pb.DESCRIPTOR.services_by_name["Sidecar"].methods)
BLOCK_BYTES = 64
WITH_DISK, WITH_QUOTA, WITH_LRU = 1, 2, 4
RAW_CALL = 255
TOKEN = "t"
TEXTS = ["", "call", "stop", "pin", f"Bearer {TOKEN}", *protocol.REQUESTS]
REMOTE_CLIENT = b"r" * limits.ID_BYTES


def seeds():
    def call(name, **fields):
        number = [method.name for method in METHODS].index(name)
        return bytes([number]) + request_type(METHODS[number])(**fields).SerializeToString()

    def prefix(key=b"aaaabbbbcccc", **scope):
        defaults = {"model": b"m", "block_bytes": BLOCK_BYTES, "block_tokens": 1, "ranks": 1}
        return {"scope": defaults | scope, "key": key}

    def lease(number, client=b"\0"):
        return {"client": client, "id": bytes([number])}

    def saved(number, prefix, rank=0, hints=None):
        yield call("Begin", client=b"\0", prefix=prefix, rank=rank, save=True, hints=hints)
        yield call("Advance", lease=lease(number), wait_ms=5)

    hashed, ranked = prefix(hash_bytes=4, salt=b"s"), prefix(ranks=2, adapter=b"a")
    times = {"age_s": 0.5, "first_token_s": 0.25, "prefill_s": 0.125}
    loading = [
        *saved(0, prefix()),
        call("Flush"),
        call("Lookup", prefixes=[prefix(), prefix(b"aaaadddd")]),
        call("Retain", prefix=prefix(), seconds=1),
        call("Retain", prefix=prefix(), seconds=1, clears_position=1),
        call("Prefetch", **prefix()),
        call("Begin", client=b"\1", prefix=prefix(), prompt_tokens=4),
        call("Report", prefix=prefix(), prompt_tokens=5, hit_tokens={"host": 1}, **times),
        call("Clear", model=b"m"),
        call("Release", **lease(1, b"\1")),
    ]
    by_hashes = [
        bytes([RAW_CALL])
        + pb.Call(method="Hello", authorization=f"Bearer {TOKEN}").SerializeToString(),
        *saved(0, hashed),
        call("Exists", **hashed),
        call("Resolve", hashes=hashed | {"key": b"dddd"}, parent=b"bbbb"),
        call("Begin", client=REMOTE_CLIENT, prefix=hashed | {"start": 1}),
        call("Stats"),
    ]
    evicting = [
        *saved(0, ranked),
        *saved(1, ranked, rank=1),
        call("Flush"),
        *saved(2, prefix(block_bytes=2 * BLOCK_BYTES + 1, key=b"eeee")),
        *saved(3, prefix(), hints={"may_decline": True, "finish_reason": "stop"}),
        *saved(4, hashed),
        call("Flush"),
        call("Begin", client=b"\0", prefix=ranked, wait_ms=5),
        call("Advance", lease=lease(5), without_stored=True),
    ]
    names = {"models": [{"model": b"m", "names": [b"hub/m"]}]}
    names["tenants"] = [{"salt": b"s", "is_named": True, "users": [b"a"]}]
    user = prefix(salt=b"s", adapter=b"a")
    operating = [
        call("AddNames", **names),
        *saved(0, user),
        *saved(1, prefix()),
        *saved(2, prefix(b"aaaadddd")),
        call("Retain", prefix=prefix(b"aaaa"), seconds=math.inf, label="pin", prompt_tokens=1),
        call("Pins"),
        call("Stats", with_usage=True),
        call("Forget", scope=prefix()["scope"], tokens=b"aaaabbbbcccc"),
        call("Unpin", label="pin", model=b"hub/m"),
        call("EndRetention", **user),
        call("ClearNamed", model=b"hub/m", salt=b"a", tenant=b"s"),
        call("Clears", exact=True),
        call("Names"),
    ]
    yield bytes([WITH_DISK]) + join(operating)
    yield bytes([0]) + join(loading)
    yield bytes([WITH_QUOTA | WITH_LRU]) + join(by_hashes)
    yield bytes([WITH_DISK]) + join(evicting)


def mutate(data, random):
    """Insert a request of the seeds' or a copy, and often change one request's field."""
    requests = list(filter(None, split(data[1:])))
    others = requests + list(split(random.choice(list(seeds()))[1:]))
    if not requests or random.random() < 0.5:
        requests.insert(random.randint(0, len(requests)), random.choice(others))
    request = requests[at := random.randrange(len(requests))]
    with suppress(DecodeError, ValueError):  # A value may not fit its field, or a message its byte.
        message = message_type(request[0]).FromString(request[1:])
        change_a_field(message, random)
        requests[at] = request[:1] + message.SerializeToString()
        return data[:1].ljust(1) + join(requests)
    return data


def change_a_field(message, random):
    if not message.DESCRIPTOR.fields:
        return
    field = random.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.name == "hit_tokens":
        value[random.choice([*TIERS, ""])] = random.choice(INTEGERS)
    elif field.is_repeated and not field.message_type:
        value.append(
            random.choice([b"", b"m", b"\xff"] if field.type == field.TYPE_BYTES else INTEGERS)
        )
    elif field.is_repeated:
        change_a_field(random.choice(value or [value.add()]), random)
    elif field.message_type:
        change_a_field(value, random)
    elif isinstance(value, bytes):
        others = [value[:-4], value + value, value + b"dddd", bytes([random.randrange(8)]), b"\xff"]
        setattr(message, field.name, random.choice(others))
    else:
        choices = {bool: [not value], int: INTEGERS, float: FLOATS, str: TEXTS}[type(value)]
        setattr(message, field.name, random.choice(choices))


def request_type(method):
    return getattr(pb, method.input_type.name)


def message_type(number):
    return pb.Call if number == RAW_CALL else request_type(METHODS[number % len(METHODS)])


class Refused(Exception):
    pass


class Clients:
    """Two that map the arena, and any number over the network. They check each block they load."""

    def __init__(self, backend):
        self._arena, self._leases = backend.tiers.arena.bytes, LeaseTable(backend)
        self._local, self._remote = (
            call_sockets.CallSocketServer(
                Service(backend, self._leases, ClearLog(), port), MessageBudget(), lambda: [TOKEN]
            )
            for port in (0, 1)
        )
        self._mapped = [self._leases.add_mapped_client() for _ in range(2)]
        self._begun, self._open = {}, set()

    def raw_call(self, data):
        """The local listener knows no client that could be named in it, so it opens no lease."""
        self._reply(self._local, data)

    def call(self, method, data):
        request = request_type(method).FromString(data)
        caller = getattr(request, "lease", request)
        if len(getattr(caller, "client", b"")) == 1:
            caller.client = self._mapped[caller.client[0] % 2]
        if len(getattr(caller, "id", b"")) == 1 and self._begun:
            caller.id = list(self._begun)[caller.id[0] % len(self._begun)]
        service = self._local if getattr(caller, "client", b"") in self._mapped else self._remote
        try:
            call = pb.Call(
                method=method.name,
                request=request.SerializeToString(),
                authorization=f"Bearer {TOKEN}",
            )
            reply = protocol.REPLIES[method.name].FromString(
                self._reply(service, call.SerializeToString())
            )
            if method.name == "Begin":
                self._begun[reply.lease_id] = request
            if method.name == "Release":
                self._open.remove(request.id)
            if isinstance(reply, pb.Window):
                (self._open.discard if reply.done else self._open.add)(reply.lease_id)
                self._copy(self._begun[reply.lease_id], reply)
        finally:
            assert self._leases._leases.keys() == self._open, "a lease that nobody knows of"

    def close(self):
        for client in self._mapped:
            self._leases.remove_mapped_client(client)
        self._leases.end_silent()
        assert not self._leases._leases, "a lease has outlived its client"

    def _reply(self, server, message):
        answer = server.answer(message)
        if answer.code:
            raise Refused(answer.details)
        return answer.reply

    def _copy(self, begin, window):
        prefix = protocol.decode_prefix(begin.prefix)
        assert protocol.decode_prefix(protocol.encode_prefix(prefix)) == prefix
        namespace = prefix.scope.namespaces[begin.rank]
        for depth, at in enumerate(np.frombuffer(window.slots, "<i8").tolist(), window.start):
            assert prefix.start <= depth < prefix.stop
            block = shake_128(namespace.digest + prefix.head(depth + 1))
            right, slot = block.digest(namespace.block_bytes), self._arena[at:]
            if begin.save:
                slot[: len(right)] = np.frombuffer(right, np.uint8)
            assert slot[: len(right)].tobytes() == right, "a hit has the wrong bytes"


@contextmanager
def sidecar(choice):
    with ExitStack() as opened:
        # A client may hold what its own next call waits for.
        opened.enter_context(patch.object(limits, "MAX_WAIT_S", 0.05))
        opened.enter_context(patch.object(deadlines, "STALL_S", 0.5))
        opened.enter_context(patch.object(limits, "REMOTE_IDLE_S", -1))
        # These catch their own bugs, and only log them.
        logs = [
            opened.enter_context(patch.object(m, "logger"))
            for m in (collector, request_log, call_sockets)
        ]
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        on_disk = {
            "disk_path": (folder / "kv",),
            "disk_size": 24 * BLOCK_BYTES,
            "request_log": folder,
        }
        settings = ServerSettings(
            host_size=12 * BLOCK_BYTES * (2 if choice & WITH_QUOTA else 1),
            salt_quota=0.5 if choice & WITH_QUOTA else None,
            policy="lru" if choice & WITH_LRU else "adaptive",
            **on_disk if choice & WITH_DISK else {},
        )
        with (
            closing(collector.Collector(settings)) as listener,
            closing(LocalBackend(settings, listener)) as backend,
        ):
            yield backend
            check_settled(SimpleNamespace(stats=backend.stats, _backend=backend))
            json.dumps(OperatorRoutes(listener, backend)._dashboard(), allow_nan=False)
        assert [log.mock_calls for log in logs] == [[], [], []]
        for path in folder.glob("*.parquet"):
            assert list(*Reader(None, None).sources(path)), "a replay cannot read the log"


def check(data):
    accepted = True
    with sidecar(data[0] if data else 0) as backend, closing(Clients(backend)) as clients:
        for request in filter(None, split(data[1:])):
            try:
                if request[0] == RAW_CALL:
                    clients.raw_call(request[1:])
                else:
                    clients.call(METHODS[request[0] % len(METHODS)], request[1:])
            except (Refused, DecodeError):
                accepted = False
            with backend.tiers._locked_ledger() as ledger:
                check_ledger(ledger)
    return accepted

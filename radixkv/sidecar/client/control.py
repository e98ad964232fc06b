"""The control calls, which may take long, and raise if the sidecar is out of reach."""

import logging
import threading
import time
from typing import Any, NamedTuple

import grpc

from radixkv.core.errors import DiskError, SidecarError
from radixkv.core.names import Names
from radixkv.core.namespace import Prefix, Scope, label_bytes
from radixkv.core.pins import PinnedPrefix, Released, Removed, Retained, is_lasting_pin
from radixkv.core.stats import Stats
from radixkv.core.turns import NO_TURNS, Turns
from radixkv.sidecar import control_messages as messages
from radixkv.sidecar import protocol
from radixkv.sidecar.client.endpoint import Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.generated.sidecar_pb2_grpc import SidecarStub

CONTROL_DEADLINE_S = 600.0
MAX_IDLE_CHANNELS = 4
MAX_IDLE_S = 10.0
"""A NAT or firewall may drop an idle connection without a word, and a call on it would time out."""
_PING_EVERY_S = 0.25
_TOO_OLD = "it is from a release without names, pins or forget, so upgrade it"

logger = logging.getLogger(__name__)


class _Idle(NamedTuple):
    channel: grpc.Channel
    stub: SidecarStub
    since: float


class ControlClient:
    """See `Control`. Its channels are not the data path's, so a flush holds up no reconnection.

    A channel serves one call at a time, and is kept for a while unless that call failed.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._lock = endpoint, threading.Lock()
        self._idle: list[_Idle] = []
        """Oldest first."""

    def stats(self, *, with_usage: bool = False) -> Stats:
        return messages.decode_stats(self.call("Stats", pb.StatsRequest(with_usage=with_usage)))

    def names(self) -> Names:
        return messages.decode_names(self.call("Names", pb.NamesRequest()))

    def retain(
        self,
        prefix: Prefix,
        seconds: float,
        label: str | None = None,
        prompt_tokens: int = 0,
        clears_position: int | None = None,
    ) -> Retained:
        """Only a hint is held to `clears_position`: a lasting pin is not a running request's."""
        is_lasting = is_lasting_pin(seconds, label)
        if is_lasting and self._is_too_old():
            raise self._too_old()
        request = pb.RetainRequest(
            prefix=protocol.encode_prefix(prefix),
            seconds=seconds,
            label=label,
            prompt_tokens=prompt_tokens,
            clears_position=None if is_lasting else clears_position,
        )
        reply, block_tokens = self.call("Retain", request), prefix.scope.identity.block_tokens
        blocks = max(reply.retained_blocks, reply.blocks)  # An older one retains what is stored.
        refusal = protocol.optional(reply, "refusal")
        return Retained(blocks * block_tokens, reply.blocks * block_tokens, refusal)

    def release(self, prefix: Prefix) -> Released:
        reply = self.call("EndRetention", protocol.encode_prefix(prefix))
        return Released(reply.pins, reply.tokens)

    def unpin(self, label: str, model: str | None = None, salt: bytes | None = None) -> Released:
        request = pb.UnpinRequest(label=label, model=label_bytes(model, "model"), salt=salt)
        reply = self.call("Unpin", request)
        return Released(reply.pins, reply.tokens)

    def pins(self) -> list[PinnedPrefix]:
        return list(map(messages.decode_pin, self.call("Pins", pb.PinsRequest()).pins))

    def forget(self, scope: Scope, tokens: bytes, turns: Turns = NO_TURNS) -> Removed:
        request = pb.ForgetRequest(
            scope=protocol.encode_scope(scope), tokens=tokens, **turns._asdict()
        )
        return messages.decode_removed(self.call("Forget", request))

    def clear_named(
        self, model: str | None, salt: bytes | None, tenant: bytes | None = None
    ) -> Removed:
        encoded = label_bytes(model, "model")
        if tenant is None and self._is_too_old():
            if model is not None or salt is not None:
                logger.warning("the sidecar is too old to know models' names, or users under keys")
            blocks = self.clear(encoded, salt)
            return Removed(blocks, matched=("exactly what was given",) if blocks else ())
        request = pb.ClearNamedRequest(model=encoded, salt=salt, tenant=tenant)
        return messages.decode_removed(self.call("ClearNamed", request))

    def clear(self, model: bytes | None, salt: bytes | None) -> int:
        return int(self.call("Clear", pb.ClearRequest(model=model, salt=salt)).blocks)

    def call(self, name: str, request: Any) -> Any:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].since >= MAX_IDLE_S:
                self._idle.pop(0).channel.close()
            kept = self._idle.pop() if self._idle else None
        try:
            if kept:
                try:
                    return self._call_on(kept.channel, kept.stub, name, request)
                except grpc.RpcError as error:
                    # It may lead to a sidecar that has since been replaced. Each of these calls
                    # can safely be made twice.
                    if error.code() != grpc.StatusCode.UNAVAILABLE:
                        raise
            channel = self._endpoint.open_channel()
            return self._call_on(channel, SidecarStub(channel), name, request)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DATA_LOSS:
                raise DiskError(error.details()) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise self._too_old() from None
            raise SidecarError(self._endpoint.explain(error)) from None

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for each in idle:
            each.channel.close()

    def _is_too_old(self) -> bool:
        return not self.call("Hello", pb.HelloRequest()).control

    def _too_old(self) -> SidecarError:
        return SidecarError(self._endpoint.explain(ConnectionError(_TOO_OLD)))

    def _call_on(self, channel: grpc.Channel, stub: SidecarStub, name: str, request: Any) -> Any:
        is_kept = False
        try:
            reply = self._wait_while_alive(stub, name, request)
            with self._lock:
                if is_kept := len(self._idle) < MAX_IDLE_CHANNELS:
                    self._idle.append(_Idle(channel, stub, time.monotonic()))
            return reply
        finally:
            if not is_kept:
                channel.close()

    def _wait_while_alive(self, stub: SidecarStub, name: str, request: Any) -> Any:
        """A flush may rightly take minutes, so it is the sidecar's silence that ends the wait."""
        headers = self._endpoint.headers
        reply = getattr(stub, name).future(request, CONTROL_DEADLINE_S, headers)
        while True:
            try:
                return reply.result(_PING_EVERY_S)
            except grpc.FutureTimeoutError:
                stub.Hello(pb.HelloRequest(), self._endpoint.timeout_s, headers)

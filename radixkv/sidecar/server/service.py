"""The protocol's methods. proto/sidecar.proto says what each does."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from radixkv.core.arguments import retention_seconds
from radixkv.core.errors import DiskError
from radixkv.core.events import ServedRequest
from radixkv.core.hit import Hit
from radixkv.core.namespace import Prefix, label_bytes
from radixkv.core.outcome import Miss, Outcome
from radixkv.core.pins import checked_pin_label
from radixkv.sidecar import control_messages as messages
from radixkv.sidecar import protocol
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.limits import MAX_LOOKUPS
from radixkv.sidecar.protocol import Refusal, optional
from radixkv.sidecar.server.leases import LeaseTable
from radixkv.store.clears import ClearLog
from radixkv.store.local import LocalBackend

logger = logging.getLogger(__name__)


class Service:
    """Serves one listener. Without a Flight port, its clients are those that map the arena."""

    def __init__(
        self, backend: LocalBackend, leases: LeaseTable, clears: ClearLog, flight_port: int = 0
    ) -> None:
        self._clears = clears
        self._backend, self._leases, self._flight_port = backend, leases, flight_port

    def call(self, method: str, request: bytes) -> bytes:
        """Run a method on a serialized request. Whatever is the caller's fault is a `Refusal`."""
        if method not in protocol.REQUESTS:
            raise Refusal(grpc.StatusCode.UNIMPLEMENTED, f"there is no method {method!r:.40}")
        try:
            reply = getattr(self, method)(protocol.REQUESTS[method].FromString(request))
        except DecodeError:
            raise Refusal(grpc.StatusCode.INTERNAL, "the request cannot be parsed") from None
        except ValueError as error:
            raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
        except DiskError as error:
            raise Refusal(grpc.StatusCode.DATA_LOSS, str(error)) from None
        return bytes(reply.SerializeToString())

    def grpc_handler(self) -> grpc.GenericRpcHandler:
        def handle(method: str, request: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                return self.call(method, request)
            except Refusal as refusal:
                context.abort(refusal.code(), refusal.details())

        methods: dict[str, Any] = {
            method: grpc.unary_unary_rpc_method_handler(partial(handle, method))
            for method in protocol.REQUESTS
        }
        return grpc.method_handlers_generic_handler(protocol.SERVICE.full_name, methods)

    def Hello(self, _: Any) -> pb.HelloReply:
        return pb.HelloReply(
            max_block_bytes=self._backend.max_block_bytes,
            flight_port=self._flight_port,
            page_groups=True,
            clears=True,
            control=True,
            call_sockets=not self._flight_port,
        )

    def Lookup(self, request: pb.LookupRequest) -> pb.LookupReply:
        if len(request.prefixes) > MAX_LOOKUPS:
            raise ValueError(f"a lookup may have at most {MAX_LOOKUPS} prefixes")
        prefixes = [protocol.decode_prefix(prefix) for prefix in request.prefixes]
        found = self._backend.match(prefixes, local=request.local)
        return pb.LookupReply(depths=[depths._asdict() for depths in found])

    def Exists(self, request: pb.Prefix) -> pb.ExistsReply:
        scope, keys, _ = protocol.decode_prefix(request, hashes=True)
        return pb.ExistsReply(stored=self._backend.exists(scope, keys))

    def Resolve(self, request: pb.ResolveRequest) -> pb.ResolveReply:
        scope, keys, _ = protocol.decode_prefix(request.hashes, request.rank, hashes=True)
        _, key, start = self._backend.resolve(scope, request.rank, keys, request.parent)
        return pb.ResolveReply(key=key, start=start)

    def Begin(self, request: pb.BeginRequest) -> pb.Window:
        prefix, mapped = protocol.decode_prefix(request.prefix, request.rank), not self._flight_port
        if prefix.scope.namespaces[0].slot_bytes > self._backend.max_block_bytes:
            raise ValueError("one block is larger than the sidecar's host_size allows")
        if length := request.prompt_tokens:
            ServedRequest(prefix, length, Outcome(Hit()))  # Refuses a length that cannot be.
        if request.save and request.HasField("clears_position"):
            prefix = self._backend.savable_part(prefix)  # First, since those are logged next.
            prefix = self._not_removed_since(request.clears_position, prefix)
        return self._advance(self._leases.begin(request, prefix, mapped=mapped), request.wait_ms)

    def Advance(self, request: pb.AdvanceRequest) -> pb.Window:
        return self._advance(request.lease, request.wait_ms, with_stored=not request.without_stored)

    def Release(self, request: pb.Lease) -> pb.ReleaseReply:
        with self._leases.use(request) as lease:
            lease.local.close()
        return pb.ReleaseReply()

    def Report(self, request: pb.ReportRequest) -> pb.Miss:
        told = protocol.decode_request(request)
        return protocol.encode_miss(self._backend.report(told) or Miss({"new": told.missed_tokens}))

    def Stats(self, request: pb.StatsRequest) -> pb.StatsReply:
        return messages.encode_stats(self._backend.stats(with_usage=request.with_usage))

    def Flush(self, _: Any) -> pb.FlushReply:
        self._backend.flush()
        return pb.FlushReply()

    def Clear(self, request: pb.ClearRequest) -> pb.ClearReply:
        blocks = self._backend.clear(optional(request, "model"), optional(request, "salt"))
        logger.info("cleared %d blocks", blocks)
        return pb.ClearReply(blocks=blocks)

    def Clears(self, request: pb.ClearsRequest) -> pb.ClearsReply:
        clears, position = self._clears.since(request.position)
        if request.exact:
            return pb.ClearsReply(logged=map(messages.encode_clear, clears), position=position)
        tenants = self._backend.catalogue.named_tenants()
        widened = dict.fromkeys(wider for clear in clears for wider in clear.whole_salts(tenants))
        requests = (pb.ClearRequest(model=each.model, salt=each.salt) for each in widened)
        return pb.ClearsReply(clears=requests, position=position)

    def Prefetch(self, request: pb.Prefix) -> pb.Depths:
        return pb.Depths(**self._backend.prefetch(protocol.decode_prefix(request))._asdict())

    def Retain(self, request: pb.RetainRequest) -> pb.RetainReply:
        prefix, seconds = protocol.decode_prefix(request.prefix), retention_seconds(request.seconds)
        label = checked_pin_label(request.label) if request.HasField("label") else None
        retain = partial(self._backend.retain, prefix, seconds, label, request.prompt_tokens)
        if request.HasField("clears_position"):
            with self._clears.adding:
                if self._not_removed_since(request.clears_position, prefix).stop < prefix.stop:
                    return pb.RetainReply(refusal="it has only just been cleared or forgotten")
                retained = retain()
        else:
            retained = retain()
        block_tokens = prefix.scope.identity.block_tokens
        return pb.RetainReply(
            blocks=retained.stored_tokens // block_tokens,
            retained_blocks=retained.tokens // block_tokens,
            refusal=retained.refusal,
        )

    def EndRetention(self, request: pb.Prefix) -> pb.Released:
        return pb.Released(**asdict(self._backend.release(protocol.decode_prefix(request))))

    def Unpin(self, request: pb.UnpinRequest) -> pb.Released:
        label, model = checked_pin_label(request.label), messages.optional_text(request, "model")
        return pb.Released(**asdict(self._backend.unpin(label, model, optional(request, "salt"))))

    def Pins(self, _: Any) -> pb.PinsReply:
        return pb.PinsReply(pins=map(messages.encode_pin, self._backend.pins()))

    def Forget(self, request: pb.ForgetRequest) -> pb.Removed:
        removed = self._backend.forget(*messages.decode_forget(request))
        logger.info("forgot %d blocks", removed.blocks)
        return messages.encode_removed(removed)

    def ClearNamed(self, request: pb.ClearNamedRequest) -> pb.Removed:
        salt, tenant = (label_bytes(optional(request, name), name) for name in ("salt", "tenant"))
        removed = self._backend.clear_named(messages.optional_text(request, "model"), salt, tenant)
        logger.info("cleared %d blocks", removed.blocks)
        return messages.encode_removed(removed)

    def AddNames(self, request: pb.KnownNames) -> pb.AddNamesReply:
        self._backend.catalogue.add(messages.decode_names(request))
        return pb.AddNamesReply()

    def Names(self, _: Any) -> pb.KnownNames:
        return messages.encode_names(self._backend.names())

    def _not_removed_since(self, position: int, prefix: Prefix) -> Prefix:
        for clear in self._clears.since(position)[0]:
            prefix = clear.savable_part(prefix)
        return prefix

    def _advance(self, handle: pb.Lease, wait_ms: int, *, with_stored: bool = True) -> pb.Window:
        with self._leases.use(handle) as lease:
            if extent := lease.advance(wait_ms / 1000):
                return protocol.encode_extent(lease.id, extent)
            if not lease.local.done:
                return pb.Window(lease_id=lease.id)
            last = pb.Window(lease_id=lease.id, done=True, missing_from=lease.local.missing_from)
            if with_stored:
                last.stored = self._backend.match([lease.local.prefix], local=True)[0].stored
            return last

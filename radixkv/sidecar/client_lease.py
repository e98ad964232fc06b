"""A client's end of a load or save. `leases.py` has the sidecar's."""

import threading
from contextlib import closing

import grpc

from radixkv.core.namespace import Prefix
from radixkv.core.slots import Bytes, Offsets
from radixkv.sidecar import wire
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.link import Link
from radixkv.tiers.backend import Copy
from radixkv.tiers.lease import windows
from radixkv.tiers.state.ledger import Window


class SidecarLease:
    """See `Lease`."""

    def __init__(
        self, link: Link, prefix: Prefix, rank: int, prompt_tokens: int = 0, *, save: bool
    ) -> None:
        self.done = False
        self.stored: int | None = None
        self._save, self._slot_bytes = save, prefix.scope.namespaces[0].slot_bytes
        self._name = pb.Lease(client=link.client)
        self._link = link
        self._begin = pb.BeginRequest(
            client=link.client,
            prefix=wire.encode_prefix(prefix),
            rank=rank,
            save=save,
            prompt_tokens=prompt_tokens,
        )

    def run(self, copy: Copy, hurry: threading.Event | None, blocks: list[int]) -> None:
        """`blocks` counts by tier as it goes, so that it stands if the sidecar fails midway."""

        def copy_and_count(start: int, slots: Offsets, memory: Bytes) -> None:
            copy(start, slots, memory)
            blocks[window.tier] += len(slots)

        with closing(self):
            for window in windows(self, hurry):
                self._link.move(
                    self._name, window, self._slot_bytes, copy_and_count, save=self._save
                )

    def advance(self, wait_s: float) -> Window | None:
        self._begin.wait_ms = wait_ms = int(wait_s * 1000)
        if self._name.id:
            reply = self._link.call(
                "Advance", pb.AdvanceRequest(lease=self._name, wait_ms=wait_ms), wait_s
            )
        else:
            reply = self._link.call("Begin", self._begin, wait_s)
        self._name.id, self.done = reply.lease_id, reply.done
        self.stored = reply.stored if reply.done else None
        return wire.decode_window(reply)

    def close(self) -> None:
        if self._name.id and not (self.done or self._link.broken):
            try:
                self._link.call("Release", self._name)
            except grpc.RpcError:
                self._link.broken = True  # Closing the link frees the lease instead.

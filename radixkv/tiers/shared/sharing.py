"""The shared tier as the driver uses it: for what this machine lacks, and never against a clear."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from radixkv.core.events import Cleared, Listener
from radixkv.core.namespace import Namespace, Prefix
from radixkv.core.settings import StoreSettings
from radixkv.tiers.machine import Fetch, Machine
from radixkv.tiers.shared.tier import SharedTier
from radixkv.tiers.shared.uploads import Lend, Uploads
from radixkv.tiers.state.load import SharedPart


class Offer(NamedTuple):
    """What the shared tier has for one load."""

    namespace: Namespace
    part: SharedPart
    fetch: Fetch
    earlier_clears: int


class Sharing:
    """While the backend is failing it has nothing, and says so without a wait."""

    def __init__(
        self, settings: StoreSettings, machine: Machine, lend: Lend, listener: Listener
    ) -> None:
        assert settings.shared is not None
        self._machine = machine
        self._tier = SharedTier(settings.shared, settings, machine.ledger.faults)
        self.uploads = Uploads(self._tier, machine, lend, listener)
        self._clearing: list[Cleared] = []
        self._ended_clears = 0

    def depths(self, keys: Sequence[tuple[Namespace, bytes]], stored: list[int]) -> list[int]:
        """How deep each key goes, counting the blocks that are `stored` on this machine."""
        if self._tier.problem:
            return stored
        return self._tier.depths([self._tier.chain(*each) for each in keys], stored)

    def lacks(self, hashes: dict[Namespace, list[bytes]]) -> dict[Namespace, list[bytes]]:
        """Those of each rank's hashes that it does not have either."""
        if self._tier.problem or not any(hashes.values()):
            return hashes
        chains = [self._tier.chain(rank, b"".join(keys)) for rank, keys in hashes.items()]
        return {
            rank: [key for key, there in zip(hashes[rank], found, strict=True) if not there]
            for rank, found in zip(hashes, self._tier.exists(chains), strict=True)
        }

    def offer(
        self, prefix: Prefix, namespace: Namespace, stored: Mapping[Namespace, int]
    ) -> Offer | None:
        """For the rank `namespace`, as deep as every rank in `stored` has the prefix."""
        if self._tier.problem or min(stored.values()) == prefix.stop:
            return None
        clears, chains = self._ended_clears, {r: self._tier.chain(r, prefix.key) for r in stored}
        starts = [max(depth, prefix.start) for depth in stored.values()]
        stop, chain = min(self._tier.depths([*chains.values()], starts)), chains[namespace]
        fetch = partial(self._tier.read, chain, memory=self._machine.arena.bytes)
        return Offer(namespace, SharedPart(stop, chain.group_blocks), fetch, clears)

    def stands(self, offer: Offer) -> bool:
        """False if it could bring back what is being cleared. Call with the machine's lock held."""
        is_doomed = any(each.covers(offer.namespace) for each in self._clearing)
        return offer.earlier_clears == self._ended_clears and not is_doomed

    def begin_clear(self, cleared: Cleared) -> None:
        """Call with the machine's lock held, and then `finish_clear` without it."""
        self.uploads.revoke(cleared.covers)
        self._clearing.append(cleared)

    def finish_clear(self, cleared: Cleared) -> None:
        try:
            self.uploads.wait()
            self._tier.clear(cleared)
        finally:
            with self._machine.changed:
                self._clearing.remove(cleared)
                self._ended_clears += 1

    def close(self) -> None:
        """Close the machine too: after the uploads that read it, and before its fetches' client."""
        self.uploads.close()
        self._machine.close()
        self._tier.close()

"""A store's retained prefixes: who holds what and until when, in this run and the next."""

import json
import logging
import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from hashlib import sha256
from io import BytesIO

from radixkv.core.arguments import TOKEN_DTYPE
from radixkv.core.namespace import Identity, Prefix, Scope
from radixkv.core.pins import is_lasting_pin
from radixkv.radix.resume_points import Path
from radixkv.radix.tree import common_bytes
from radixkv.store.pin_room import PinRecord, PinRoom
from radixkv.store.resume_keys import chains, full_namespaces, group_scope
from radixkv.store.state_file import StateFile
from radixkv.tiers.manager import TierManager
from radixkv.tiers.state.ledger import HOST
from radixkv.tiers.state.retention import FOREVER_NS

SAVE_HINTS_WITHIN_S = 60.0
"""Each request may bring a hint, and losing one costs little."""

logger = logging.getLogger(__name__)


class PinTable:
    """Safe across threads. Its lock is taken before the tiers', and is not held across I/O.

    A change is durable once `file.save` has returned.
    """

    def __init__(self, tiers: TierManager, host_bytes: int, ttl_s: float | None) -> None:
        self._tiers, self._ttl_s = tiers, ttl_s or math.inf
        self._room = PinRoom(host_bytes, tiers.allowances[HOST])
        self._lock = threading.Lock()
        self._pins: list[PinRecord] = []
        self.file = StateFile("pins", tiers.folders, tiers.cipher, self._dump)
        self.file.load(self._restore)

    @property
    def problem(self) -> str | None:
        with self._lock:
            suspensions = [pin.suspension for pin in self._pins if pin.suspension]
        return self.file.problem or next(iter(suspensions), None)

    def add(
        self,
        prefix: Prefix,
        seconds: float,
        label: str | None,
        prompt_tokens: int,
        resume_blocks: int,
    ) -> tuple[PinRecord | None, str | None]:
        """Return the pin, if there is one, and why it is not all of `prefix`, if it is not.

        One with a label is whole or refused. Any other takes as long a head as there is room for.
        """
        is_lasting = is_lasting_pin(seconds, label)
        if label is None:
            seconds = min(seconds, self._ttl_s)
        with self._lock:
            now_ns = self._drop_expired()
            until_ns = min(now_ns + int(min(seconds * 1e9, FOREVER_NS)), FOREVER_NS)
            asked = PinRecord(
                prefix, until_ns, label, is_lasting, _digest(prefix), prompt_tokens, resume_blocks
            )
            replaced = [each for each in self._pins if _takes_over(asked, each)]
            for each in replaced if label is None else ():  # Asking again never shortens it.
                asked.until_ns = max(asked.until_ns, each.until_ns)
                asked.is_lasting |= each.is_lasting
            pin, plan = asked, self._room.plan(asked, self._pins, replaced)
            if refusal := plan.refusal:
                if label is not None or not (blocks := self._blocks_that_fit(asked, replaced)):
                    return None, refusal
                plan = self._room.plan(pin := _head(asked, blocks), self._pins, replaced)
            self._begin(pin)
            self._end([*replaced, *plan.displaced])
        self.file.note_change(SAVE_HINTS_WITHIN_S)
        return pin, refusal

    def release(self, prefix: Prefix) -> list[PinRecord]:
        """End the pins on exactly this prefix, and return them."""
        scope, digest = prefix.scope, _digest(prefix)
        return self.end(
            lambda pin: (
                pin.prefix.scope == scope
                and (pin.asked_digest == digest or pin.prefix.key == prefix.key)
            ),
            goes_first=True,
        )

    def end(self, covers: Callable[[PinRecord], bool], *, goes_first: bool) -> list[PinRecord]:
        """End some pins, and return them."""
        with self._lock:
            self._drop_expired()
            self._end(ended := list(filter(covers, self._pins)), goes_first=goes_first)
        if ended:
            self.file.note_change(0)
        return ended

    def forks(self, scope: Scope, tokens: bytes) -> dict[PinRecord, int]:
        """The depth of each fork that a pin puts on a conversation, stored or not.

        That is where one parts from it, or where a labelled one ends before it does.
        """
        namespace, forks = scope.namespaces[0], {}
        for pin in self.records():
            key = pin.prefix.key
            if pin.namespace != namespace or key.startswith(tokens):
                continue
            is_shorter = pin.asked_tokens * TOKEN_DTYPE.itemsize < len(tokens)
            if (pin.label is not None and is_shorter) or not tokens.startswith(key):
                forks[pin] = common_bytes(key, memoryview(tokens)) // namespace.key_bytes
        return forks

    def records(self) -> list[PinRecord]:
        with self._lock:
            self._drop_expired()
            return list(self._pins)

    def note_resume_point(self, point: Prefix) -> None:
        """Pins move on to a deeper one, since engines choose where to save theirs, and when."""
        if not (self._pins and point.key):
            return
        namespace, depth = point.scope.namespaces[0], point.stop
        with self._lock:
            deepened = [
                pin
                for pin in self._pins
                if pin.resume_blocks < depth
                and pin.namespace == namespace
                and pin.prefix.key.startswith(point.key)
            ]
            for pin in deepened:
                pin.resume_blocks = depth
                self._hold(pin)
        if deepened:
            self.file.note_change(SAVE_HINTS_WITHIN_S)

    def _begin(self, pin: PinRecord) -> None:
        self._hold(pin)
        self._pins.append(pin)
        self._room.take(pin)

    def _hold(self, pin: PinRecord) -> None:
        if not pin.suspension:
            self._tiers.hold(pin, _paths(pin), pin.until_ns)

    def _end(self, pins: Iterable[PinRecord], *, goes_first: bool = False) -> None:
        for pin in pins:
            self._pins.remove(pin)
            self._room.give_back(pin)
            self._tiers.end_hold(pin, goes_first=goes_first)

    def _drop_expired(self) -> int:
        """Return the time."""
        now_ns = self._tiers.now_ns()
        if expired := [pin for pin in self._pins if pin.until_ns <= now_ns]:
            self._end(expired)
            self.file.note_change(SAVE_HINTS_WITHIN_S)
        return now_ns

    def _blocks_that_fit(self, asked: PinRecord, replaced: list[PinRecord]) -> int:
        def is_refused(blocks: int) -> bool:
            return self._room.plan(_head(asked, blocks), self._pins, replaced).refusal is not None

        if any(group.kind != "full" for group in asked.prefix.scope.identity.groups):
            # A head is of no use unless it ends at a resume point.
            return 0 if is_refused(asked.resume_blocks) else asked.resume_blocks
        if is_refused(1):
            return 0
        return bisect_left(range(1, asked.prefix.stop), True, key=is_refused)

    def _dump(self) -> bytes:
        with self._lock:
            pins = list(self._pins)
        described = [
            {
                "identity": asdict(pin.prefix.scope.identity),
                "salt": pin.prefix.scope.salt,
                "adapter": pin.prefix.scope.adapter,
                "hash_bytes": pin.prefix.scope.hash_bytes,
                "key_bytes": len(pin.prefix.key),
                "until_ns": pin.until_ns,
                "label": pin.label,
                "is_lasting": pin.is_lasting,
                "asked_digest": pin.asked_digest,
                "asked_tokens": pin.asked_tokens,
                "resume_blocks": pin.resume_blocks,
            }
            for pin in pins
        ]
        line = json.dumps(described, default=bytes.hex).encode()
        return b"".join((line, b"\n", *(pin.prefix.key for pin in pins)))

    def _restore(self, contents: bytes) -> None:
        now_ns, found = self._tiers.now_ns(), _parse(contents)
        live = [pin for pin in found if pin.until_ns > now_ns]
        with self._lock:
            for pin in sorted(live, key=lambda pin: (pin.label is None, not pin.is_lasting)):
                plan = self._room.plan(pin, self._pins)
                if plan.refusal and pin.is_lasting:
                    name = "a pin" if pin.label is None else f"the pin {pin.label!r}"
                    pin.suspend(f"{name} no longer fits, so it holds nothing: {plan.refusal}")
                    logger.warning("%s", pin.suspension)
                if pin.is_lasting or not (plan.refusal or plan.displaced):
                    self._begin(pin)
            self._pins.sort(key=live.index)
        if len(self._pins) < len(found):
            self.file.note_change(SAVE_HINTS_WITHIN_S)


def _parse(contents: bytes) -> list[PinRecord]:
    stream, pins = BytesIO(contents), []
    try:
        for each in json.loads(stream.readline()):
            labels = (each[name] for name in ("salt", "adapter"))
            salt, adapter = (None if text is None else bytes.fromhex(text) for text in labels)
            scope = Scope.of(Identity(**each["identity"]), salt, adapter, each["hash_bytes"])
            pin = PinRecord(
                Prefix(scope, stream.read(each["key_bytes"])),
                each["until_ns"],
                each["label"],
                each["is_lasting"],
                bytes.fromhex(each["asked_digest"]),
                each["asked_tokens"],
                each["resume_blocks"],
            )
            pins.append(pin)
    except (KeyError, TypeError) as error:
        raise ValueError(f"it is malformed ({error!r:.80})") from None
    return pins


def _takes_over(new: PinRecord, old: PinRecord) -> bool:
    """A label names one pin in its scope. A hint also takes over from one on its own head that
    ends no later, as when a chat is retained after each turn.
    """
    if old.label != new.label or old.prefix.scope != new.prefix.scope:
        return False
    if new.label is not None or old.asked_digest == new.asked_digest:
        return True
    is_outlasted = not (new.is_lasting or old.is_lasting) and old.until_ns <= new.until_ns
    return is_outlasted and new.prefix.key.startswith(old.prefix.key)


def _head(pin: PinRecord, blocks: int) -> PinRecord:
    return replace(pin, prefix=Prefix(pin.prefix.scope, pin.prefix.head(blocks)))


def _digest(prefix: Prefix) -> bytes:
    return sha256(prefix.key).digest()


def _paths(pin: PinRecord) -> list[Path]:
    """Its windows and states, and then its KV, on every rank."""
    scope, paths = pin.prefix.scope, list[Path]()
    point = Prefix(scope, pin.prefix.head(pin.resume_blocks))
    for group in scope.identity.groups if point.key else ():
        if group.kind != "full":
            hashes = b"".join(key for chain in chains(point, group) for key in chain)
            paths += [(rank, hashes) for rank in group_scope(scope, group).namespaces]
    return paths + [(rank, pin.prefix.key) for rank in full_namespaces(pin.prefix)]

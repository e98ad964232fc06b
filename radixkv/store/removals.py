"""Clears and forgets, from all that a store keeps: its tiers, its pins and its catalogue."""

import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from radixkv.core.arguments import TOKEN_DTYPE
from radixkv.core.errors import DiskError
from radixkv.core.events import Cleared
from radixkv.core.names import KnownModel, Names, tenant_label, tenant_name
from radixkv.core.namespace import Namespace, Prefix, Scope, encode_text, salt_digest
from radixkv.core.pins import Removed
from radixkv.core.turns import NO_TURNS, Turns
from radixkv.store.catalogue import Catalogue
from radixkv.store.clears import Clear, ClearWatchers, Conversation
from radixkv.store.pin_room import PinRecord
from radixkv.store.pins import PinTable
from radixkv.store.resume_keys import full_namespaces, group_scope, sparse_keys
from radixkv.tiers.manager import TierManager

MAX_SEARCHED_BRANCHES = 4096
"""A prompt with more than these after it counts as shared, whatever they are."""


class Removals:
    """Safe across threads. Each call returns once it is durable, or raises `DiskError`.

    Pins end after the watchers have been told, since until then a running request may add one.
    """

    def __init__(self, tiers: TierManager, pins: PinTable, catalogue: Catalogue) -> None:
        self._tiers, self._pins, self._catalogue = tiers, pins, catalogue
        self.watchers = ClearWatchers()
        self._lock = threading.Lock()
        self._untold: tuple[Clear, ...] = ()
        """Those that have begun, and that the watchers have yet to act on."""

    def savable_part(self, prefix: Prefix) -> Prefix:
        """Keeps a running request from saving again what is being removed."""
        for clear in self._untold:
            prefix = clear.savable_part(prefix)
        return prefix

    def clear(self, clear: Clear) -> Removed:
        cleared = clear.digests
        if clear.adapter is not None:
            cleared = Cleared(cleared.model, cleared.salt, self._namespaces_of_user(clear))
        with self._holding_back_saves(clear):
            self._catalogue.drop(clear)
            try:
                blocks = 0 if cleared.namespaces == frozenset() else self._tiers.clear(cleared)
            finally:
                self.watchers.tell(clear)
                pins = self._pins.end(lambda pin: cleared.covers(pin.namespace), goes_first=False)
                self._erase_from_files()
        return Removed(blocks, len(pins))

    def clear_named(
        self, model: str | None, salt: bytes | None, tenant: bytes | None = None
    ) -> Removed:
        """See `Control.clear_named`. If one part fails, the others are still done."""
        names, blocks, pins = self._catalogue.names(), 0, 0
        matched, failures = list[str](), list[DiskError]()
        for (given, is_known_model), (clear, known) in product(
            _models_called(names, model).items(), _meanings(names, salt, tenant)
        ):
            try:
                removed = self.clear(clear._replace(model=given))
            except DiskError as error:
                failures.append(error)
                continue
            blocks, pins = blocks + removed.blocks, pins + removed.pins
            if removed.blocks or removed.pins or (is_known_model and known):
                matched += known or [_describe(clear, model)]
        if failures:
            raise failures[0]
        if salt is None and matched:
            matched = ["everything" if model is None else f"model {model}"]
        return Removed(blocks, pins, matched=tuple(dict.fromkeys(matched)))

    def forget(self, scope: Scope, tokens: bytes, turns: Turns = NO_TURNS) -> Removed:
        identity, salt, adapter, hash_bytes, _ = scope
        if hash_bytes:
            raise ValueError("a conversation is forgotten by its tokens, not by hashes")
        if not tokens:
            raise ValueError("tokens is empty: to remove all that a salt has, clear it")
        tokens = self._first_unshared_prompt(scope, tokens, turns)
        keep_blocks = max(self._pins.forks(scope, tokens).values(), default=0)
        conversation = Conversation.of(tokens, identity.block_tokens)

        def keeping(blocks: int) -> Clear:
            kept = conversation._replace(kept_tokens=blocks * identity.block_tokens)
            return Clear(encode_text(identity.model), salt, adapter, kept)

        namespaces = _kv_namespaces(scope)
        dependents = partial(_windows_and_states, scope) if identity.groups else None
        # If the tiers fail, they may not say where the fork was. The pins then go by the whole.
        stem, start = tokens, keep_blocks
        with self._holding_back_saves(keeping(keep_blocks)):
            try:
                forgetting = self._tiers.forget(namespaces, tokens, keep_blocks, dependents)
                start = forgetting.start
                stem = forgetting.event.stem if forgetting.event else tokens
            finally:
                self.watchers.tell(keeping(start))
                pins = self._pins.end(partial(_has_stem, scope, stem), goes_first=False)
                self._erase_from_files()
        kept_tokens = start * identity.block_tokens
        return Removed(forgetting.blocks, len(pins), kept_tokens, is_partial=forgetting.is_partial)

    def _first_unshared_prompt(self, scope: Scope, chat: bytes, turns: Turns) -> bytes:
        """The shortest of a chat's prompts that no other chat or pin continues, or all of it."""

        def prompt(tokens: int) -> bytes:
            return chat[: tokens * TOKEN_DTYPE.itemsize]

        def is_unshared(tokens: int) -> bool:
            if self._pins.forks(scope, prompt(tokens)) != self._pins.forks(scope, chat):
                return False
            return all(
                count < MAX_SEARCHED_BRANCHES and turns.fork(chat, key) is None
                for namespace in _kv_namespaces(scope)
                for count, key in enumerate(
                    self._tiers.removals.keys_from(namespace, prompt(tokens))
                )
            )

        lengths = turns.prompt_tokens
        first = bisect_left(lengths, True, key=is_unshared)
        return prompt(lengths[first]) if first < len(lengths) else chat

    @contextmanager
    def _holding_back_saves(self, clear: Clear) -> Iterator[None]:
        with self._lock:
            self._untold += (clear,) if self.watchers else ()
        try:
            yield
        finally:
            with self._lock:
                self._untold = tuple(each for each in self._untold if each is not clear)

    def _erase_from_files(self) -> None:
        """Even if no pin has just ended, the file may still have one that ended earlier."""
        self._catalogue.file.erase_damaged()
        self._pins.file.erase_damaged()
        self._pins.file.save()

    def _namespaces_of_user(self, clear: Clear) -> frozenset[bytes]:
        """A namespace does not show its adapter, so each that the user could have is worked out."""
        salts = self._catalogue.named_tenants() if clear.salt is None else [clear.salt]
        return frozenset(
            namespace.digest
            for model in self._catalogue.names().models
            if clear.model in (None, encode_text(model.model))
            for salt in salts
            for scope in _scopes(model, salt, clear.adapter)
            for namespace in scope.namespaces
        )


def _models_called(names: Names, model: str | None) -> dict[bytes | None, bool]:
    """Each `model` string that is meant, and whether the catalogue has it."""
    if model is None:
        return {None: True}
    known = [each.model for each in names.models_called(model)]
    return {encode_text(each): each in known for each in (*known, model)}


def _meanings(
    names: Names, salt: bytes | None, tenant: bytes | None
) -> Iterator[tuple[Clear, list[str]]]:
    """The clears that `salt` may stand for, each with the known people whom it covers."""
    if salt is None:
        if tenant is not None:
            raise ValueError("tenant says whose user salt is, so it needs a salt")
        yield Clear(None, None), ["all"]
        return
    if tenant is None:
        known = [
            each
            for each in names.tenants
            if salt in (each.salt, tenant_label(salt_digest(each.salt)).encode())
        ]
        for each in known:
            yield Clear(None, each.salt), [f"{'tenant' if each.is_named else 'salt'} {each.name}"]
        if not known:
            yield Clear(None, salt), []
    if tenant is not None or any(each.is_named for each in names.tenants):
        owners = (each for each in names.tenants if salt in each.users)
        users = [Clear(None, each.salt, salt) for each in owners if tenant in (None, each.salt)]
        yield Clear(None, tenant, salt), [_describe(user, None) for user in users]


def _describe(clear: Clear, model: str | None) -> str:
    if clear.adapter is None:
        return f"model {model}" if clear.salt is None else f"salt {tenant_name(clear.salt)}"
    user = f"user {tenant_name(clear.adapter)}"
    return user if clear.salt is None else f"{user} of tenant {tenant_name(clear.salt)}"


def _scopes(model: KnownModel, salt: bytes, adapter: bytes | None) -> Iterator[Scope]:
    for identity in model.identities:
        yield (scope := Scope.of(identity, salt, adapter))
        if identity.groups:
            yield from (group_scope(scope, group) for group in identity.groups)
        else:
            yield from (Scope.of(identity, salt, adapter, width) for width in model.hash_bytes)


def _kv_namespaces(scope: Scope) -> Sequence[Namespace]:
    return full_namespaces(Prefix(scope, b"")) or scope.namespaces


def _has_stem(scope: Scope, stem: bytes, pin: PinRecord) -> bool:
    return pin.namespace == scope.namespaces[0] and pin.prefix.key.startswith(stem)


def _windows_and_states(scope: Scope, key: bytes, start: int) -> Iterator[tuple[Namespace, bytes]]:
    """Those that belong to the blocks of `key` from `start` on, for every rank."""
    prefix = Prefix(scope, key)
    for group in scope.identity.groups:
        if group.kind != "full":
            keys = sparse_keys(prefix, group, range(start, prefix.stop))
            yield from product(group_scope(scope, group).namespaces, keys)

"""Carries out the cache policy for the decoder. Whatever goes wrong in the store ends as a miss."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from radixkv.core.hit import Hit, hit_between
from radixkv.core.outcome import Miss
from radixkv.core.save_hints import SaveHints
from radixkv.decoder.device_tier import DeviceTier
from radixkv.decoder.loads import Loads
from radixkv.decoder.request import Request
from radixkv.decoder.retention import Retainer
from radixkv.engine_adapter.policy.holds import Holds
from radixkv.engine_adapter.policy.lookups import Labels, Lookup, Lookups
from radixkv.engine_adapter.policy.requests import CachePolicy
from radixkv.engine_adapter.ungrouped import EitherLayout, UngroupedBlocks, UngroupedHit
from radixkv.store.cache import Cache
from radixkv.store.calls import Transfer
from radixkv.transfer.workers import Workers

LOAD_GRACE_S = 2.0
PREFETCH_AHEAD = 4
"""Further back in line, a prefetch could push out what the requests before it need."""

logger = logging.getLogger(__name__)


class Transfers:
    """Only `wait_for_writes` waits. `wake` is called whenever `poll` has something to take in."""

    def __init__(
        self,
        cache: Cache | None,
        ungrouped: UngroupedBlocks | None,
        device: DeviceTier,
        wake: Callable[[], None],
    ) -> None:
        self.policy = CachePolicy(device.size.block_tokens, max_failed_loads=1)
        self._cache, self._ungrouped, self._device = cache, ungrouped, device
        self.has_store = cache is not None
        self._wake: Callable[[object], None] = lambda _: wake()
        index = EitherLayout(cache, ungrouped.index) if cache and ungrouped else cache
        self._lookups = Lookups(index, 4, self._warn) if index else None
        self._looking_up: dict[Request, Lookup] = {}
        """Requests that have been admitted."""
        self._holds = Holds(self._warn)
        self.loads = Loads(
            device, self.policy.speeds, self._holds, LOAD_GRACE_S, self._wake, self._warn
        )
        self._retainer = Retainer(cache, self._warn) if cache else None
        self._prefetcher = Workers(1 if cache else 0, "prefetch")
        self._ahead: Future[Any] | None = None
        """The one call for requests in line, which must not crowd out those that are admitted."""
        self._writing = threading.Lock()
        """Held from the check that a request is not deleted until its save or report has begun."""
        self._last_writes: dict[str, Future[Any]] = {}
        self._last_warning = ""

    @property
    def busy(self) -> bool:
        return bool(self._looking_up or self.loads or self._holds)

    def is_loading(self, request: Request) -> bool:
        return request in self.loads or request in self._looking_up

    def look_up(self, *requests: Request) -> Future[None] | None:
        """In one call. Any thread may ask for requests that the scheduler does not have yet."""
        batch = []
        for request in requests:
            table, state, options = request.table, request.cache, request.options
            if self._lookups and self.policy.may_load(state) and table.shared < table.reusable:
                labels = Labels(options.salt, options.subsalt)
                state.lookup = Lookup(table.head(table.reusable), labels, LOAD_GRACE_S)
                batch.append(state.lookup)
        if not (self._lookups and batch):
            return None
        answered = self._lookups.start(batch)
        answered.add_done_callback(self._wake)
        return answered

    def note_waiting(self, request: Request) -> None:
        if not request.has_waited and request.cache.lookup and request.cache.lookup.pending:
            self.cancel_lookup(request)  # `look_ahead` asks again, when that holds nobody up.
        request.has_waited = True

    def look_ahead(self, line: Sequence[Request]) -> None:
        """Use the time that requests wait: learn their hits, and bring the first ones into RAM.

        A prefetch only ever saves time, so a failure is left for the request's own load to meet.
        """
        if self._cache is None or (self._ahead and not self._ahead.done()):
            return
        if request := next(filter(_gains_from_prefetch, line[:PREFETCH_AHEAD]), None):
            request.prefetched = True
            prefetch = partial(self._cache.prefetch, request.prompt, **request.options.labels)
            self._ahead = self._prefetcher.submit(prefetch)
            self._ahead.add_done_callback(self._wake)
        else:
            self._ahead = self.look_up(*(each for each in line if each.cache.lookup is None))

    def start_load(self, request: Request) -> None:
        """Fetch what the store has beyond the device hit of a request that has been admitted."""
        table, state = request.table, request.cache
        if request.has_waited or table.shared == table.reusable:
            self.cancel_lookup(request)
        if state.lookup is None:
            self.look_up(request)
        lookup, state.lookup = state.lookup, None
        state.looked_up_at = lookup.asked_at if lookup else time.monotonic()
        if lookup and lookup.ended:
            self._load_found(request, lookup.hit)
        elif lookup:
            self._looking_up[request] = lookup

    def save_prompt(self, request: Request) -> None:
        """Save the request's full blocks. For those already stored, this refreshes their use."""
        if self.policy.plan_save(request.cache, request.table.computed):
            self._save(request, request.table.shared, [], request.cache.hints())

    def save_rest(self, request: Request, hints: SaveHints) -> None:
        """As it leaves the device. If it has not ended it will return, so the save is plain."""
        table = request.table
        has_news = hints.has_answer or request.cache.stored_blocks < table.shared
        if has_news and table.shared and not table.is_resuming:
            self.policy.plan_last_save(request.cache, table.computed)
            self._save(request, table.shared, self._keep_pages(request, table.shared), hints)

    def save_resume_points(self, request: Request) -> None:
        """Those that the request has reached. This must come before its pages slide."""
        table, state = request.table, request.cache
        reached = {depth for depth in table.resume_points if depth <= table.shared}
        table.resume_points -= reached
        for depth in sorted(reached):
            pages = self._keep_pages(request, depth)
            if not state.is_refused:
                self.policy.plan_save(state, depth * table.block_tokens)
                self._save(request, depth, pages, state.hints())

    def report(self, request: Request) -> None:
        """Tell the store how a request fared, once it has its first token."""
        if self._cache is None or request.cache.is_reported:
            return
        prompt, times = request.prompt, (request.first_token_s, request.prefill_s)
        if outcome := self.policy.take_report(request.cache, len(prompt), *times):
            with self._failing_open(), self._writing:
                if request.is_deleted:  # The metrics would keep its tokens.
                    request.generation.miss = _cleared(len(prompt) - outcome().hit.tokens)
                    return
                described = replace(outcome(), messages=request.messages)
                miss = self._cache.report(prompt, described, **request.options.labels)
                request.generation.miss = self._last_writes["report"] = miss

    def wait_for_writes(self) -> None:
        """Until the saves, reports and hints under way have ended. Any thread but the decoder's."""
        if self._retainer:
            self._retainer.wait()
        with self._writing:
            last_writes = list(self._last_writes.values())
        wait(last_writes)  # The store runs those of each kind in order.
        with self._writing:  # A save's callbacks refer to its request, and so to its tokens.
            self._last_writes = {
                kind: each for kind, each in self._last_writes.items() if not each.done()
            }

    def poll(self) -> list[Request]:
        """Take in the transfers that have ended, and return the requests whose loads failed."""
        self._holds.release_ended()
        for request, lookup in list(self._looking_up.items()):
            if lookup.ended:
                self._load_found(request, self._looking_up.pop(request).hit)
            elif not lookup.pending:
                self.cancel_lookup(request)
                self._warn(TimeoutError("a lookup is late"))
        return self.loads.poll()

    def cancel_lookup(self, request: Request) -> None:
        if lookup := self._looking_up.pop(request, request.cache.lookup):
            lookup.ended, request.cache.lookup = True, None

    def reclaim(self) -> bool:
        """Press for the blocks that copies are holding, and say whether there are any."""
        self._holds.hurry_overdue()
        return bool(self._holds)

    def close(self) -> None:
        self._prefetcher.close()
        if self._retainer:
            self._retainer.close()
        if self._lookups:
            self._lookups.close()

    def _load_found(self, request: Request, found: Hit) -> None:
        state, table, on_device = request.cache, request.table, request.table.computed
        if table.is_private:  # A hit would mix the tree's blocks with those that have left it.
            found = Hit()
        if self._device.pages is None:
            wanted = self.policy.plan_load(state, found, on_device, found.tokens)
            reached = on_device + wanted.tokens
        else:
            wanted, reached = self._begin_resuming(request, found)
        self.policy.note_admission(state, found.tokens, reached)
        source = self._ungrouped if isinstance(found, UngroupedHit) else self._cache
        if source is not None and (wanted or table.is_resuming):
            self.loads.start(request, source, wanted)

    def _begin_resuming(self, request: Request, found: Hit) -> tuple[Hit, int]:
        """The KV to load, which the device may have already, and the tokens that will be reused."""
        table, depth = request.table, found.tokens // request.table.block_tokens
        request.plan_resume_points(found.matched_tokens)
        is_wanted = self.policy.plan_resume(request.cache, found, table.computed)
        if not (is_wanted and self._device.begin_resuming(table, depth)):
            return Hit(), table.computed
        table.resume_points = {each for each in table.resume_points if each >= depth}
        request.cache.reused_tokens = {"device": table.computed}
        return hit_between(found, table.computed, found.tokens), found.tokens

    def _keep_pages(self, request: Request, depth: int) -> list[int]:
        """The device keeps a resume point whether or not the store does."""
        return self._device.pages.keep(request.table, depth) if self._device.pages else []

    def _save(self, request: Request, depth: int, pages: list[int], hints: SaveHints) -> None:
        def end(transfer: Transfer[int], let_go: Callable[[], None]) -> None:
            let_go()
            request.cache.note_stored(depth, transfer.missing_from)

        table, device = request.table, self._device
        if self._cache and self._retainer:
            with self._failing_open(), self._writing:
                if request.is_deleted:
                    return
                ids, labels = device.block_ids(table.blocks, pages), request.options.labels
                transfer = self._cache.start_save(
                    table.head(depth), ids, **labels, **hints._asdict()
                )
                self._last_writes["save"] = transfer.future
                self._holds.add(transfer, partial(end, transfer, device.hold(table, pages)))
                transfer.future.add_done_callback(self._wake)
                self._retainer.retain_after(transfer.future, request, depth)

    @contextmanager
    def _failing_open(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(error)

    def _warn(self, error: BaseException) -> None:
        if repr(error) != self._last_warning:
            self._last_warning = repr(error)
            logger.warning("going on without the store: %r", error)


def _cleared(tokens: int) -> Future[Miss | None]:
    miss: Future[Miss | None] = Future()
    miss.set_result(Miss({"cleared": tokens}))
    return miss


def _gains_from_prefetch(request: Request) -> bool:
    stored = request.stored
    at_hand = max(request.on_device, stored.by_tier.get("host", 0))
    return stored.tokens > at_hand and not request.prefetched

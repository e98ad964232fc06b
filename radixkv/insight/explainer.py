"""Says why a request missed, from what its namespace has held before."""

from collections import Counter, deque

from radixkv.core.events import Cleared, Damaged, Request, Saved
from radixkv.core.outcome import Miss
from radixkv.insight.curve import CapacityCurve
from radixkv.insight.hashing import Hashes, block_hashes
from radixkv.insight.history import History
from radixkv.insight.rewrites import Rewrites

MAX_HELD_S = 10.0
MAX_HELD_BYTES = 16 << 20


class Explainer:
    """A request's report can arrive after its own save, which would make its blocks look old. So
    a save is held back until a request that was looked up after it needs to know.
    """

    def __init__(self, ttl_s: float | None) -> None:
        self.curve = CapacityCurve()
        self._history = History(ttl_s)
        self._rewrites = Rewrites()
        self._held: deque[Saved] = deque()
        self._held_bytes = 0

    def note(self, event: Saved | Damaged | Cleared, now: float) -> None:
        if isinstance(event, Saved):
            if event.prefix.key:
                self._held.append(event)
                self._held_bytes += len(event.prefix.key)
            self._take_in_saves(now - MAX_HELD_S)
            return
        self._take_in_saves(now)
        if isinstance(event, Cleared):
            self._history.clear(event)
            self._rewrites.clear(event)
        else:
            scope, _, start = event.prefix
            lost = block_hashes(event.prefix)[start:]
            self._history.add(scope.namespaces[0], lost, now, "damaged")

    def explain(self, request: Request, now: float, known: Miss | None = None) -> Miss:
        """Learn from a request, and return its miss. That is worked out unless it is `known`."""
        self._take_in_saves(request.outcome.looked_up_at)
        hashes, scope = block_hashes(request.prefix), request.prefix.scope
        miss = known or self._account(request, hashes)
        hit_blocks = request.outcome.hit.tokens // scope.identity.block_tokens
        self._history.add(scope.namespaces[0], hashes[:hit_blocks], now)
        self.curve.count(request, hashes, now)
        return miss

    def _account(self, request: Request, hashes: Hashes) -> Miss:
        """After the hit comes what was found, then what was here once, and then the rest."""
        (scope, key, _), outcome = request.prefix, request.outcome
        block_tokens, hit = scope.identity.block_tokens, outcome.hit.tokens
        found = min(max(outcome.found_tokens, hit), request.prompt_tokens)
        tokens = Counter[str]()

        _, fate = self._history.recall(hashes[hit // block_tokens :][:1], outcome.looked_up_at)
        if outcome.declined:
            tokens["declined"] = found - hit
        else:  # It was there at the lookup, and the load did not bring it.
            tokens[fate if fate in ("damaged", "cleared") else "unavailable"] = found - hit

        first = found // block_tokens
        blocks, fate = self._history.recall(hashes[first:], outcome.looked_up_at)
        seen = max((first + blocks) * block_tokens, found)
        tokens[fate] += seen - found

        rewrite = None if scope.hash_bytes else self._rewrites.find(scope.namespaces[0], key, seen)
        tokens["rewritten"] = rewrite.cost_tokens if rewrite else 0
        tokens["new"] += request.missed_tokens - tokens.total()
        return Miss(dict(+tokens), rewrite.position if rewrite else None)

    def _take_in_saves(self, before: float) -> None:
        while self._held and (self._held[0].at <= before or self._held_bytes > MAX_HELD_BYTES):
            prefix, at = self._held.popleft()
            self._held_bytes -= len(prefix.key)
            hashes, namespace = block_hashes(prefix), prefix.scope.namespaces[0]
            self._history.add(namespace, hashes, at)
            self.curve.use(prefix.scope, hashes)
            if not namespace.by_key:
                self._rewrites.add(namespace, prefix.key, hashes)

"""The decoder's public face."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from radixkv.config.sizes import Size, parse_size
from radixkv.core.arguments import (
    Integers,
    checked_store_dtype,
    has_lone_surrogate,
    index_array,
    listed,
    whole_number,
)
from radixkv.core.errors import Error
from radixkv.core.namespace import Label
from radixkv.core.stats import TierStats
from radixkv.decoder.activity import Activity
from radixkv.decoder.block_table import BlockTable, device_namespace
from radixkv.decoder.checkpoint import Checkpoint, load_checkpoint
from radixkv.decoder.deletions import Deletion, Deletions
from radixkv.decoder.drafts import Drafter
from radixkv.decoder.earlier_answers import EarlierAnswers
from radixkv.decoder.generation import Generation, Result
from radixkv.decoder.grammar import Grammar, GrammarCompiler
from radixkv.decoder.last_message import LastMessage
from radixkv.decoder.logit_rules import LogitRules
from radixkv.decoder.loop import Loop
from radixkv.decoder.options import Options
from radixkv.decoder.pool import WINDOW
from radixkv.decoder.request import Request, RequestSource
from radixkv.decoder.runner import Runner
from radixkv.decoder.sampling import Sampler
from radixkv.decoder.step.stage import StepStatus
from radixkv.decoder.text import TextStream
from radixkv.engine_adapter.families import ONCE_UNGROUPED
from radixkv.engine_adapter.policy.requests import CacheState
from radixkv.engine_adapter.ungrouped import UngroupedBlocks
from radixkv.store.clears import Clear, ClearWatchers
from radixkv.store.store import Store


class Decoder:
    """Generates text in continuous batches, and skips prefill for every prefix that is cached.

    Make one with `from_pretrained`. Safe across threads: concurrent calls share steps.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        store: Store | None,
        device_bytes: int,
        block_tokens: int,
        step_tokens: int,
        drafts: bool = True,
        store_dtype: str | None = None,
    ) -> None:
        config = checkpoint.model.config
        runner = Runner(checkpoint.model, device_bytes, block_tokens, step_tokens)
        self.tokenizer = checkpoint.tokenizer
        self.context_tokens, self.device_tokens = runner.context_tokens, runner.longest_tokens
        self.device, self.dtype = runner.pool.device, checkpoint.model.dtype
        self._last_message = (
            LastMessage(self.tokenizer) if runner.shape.needs_resume_points else None
        )
        self._vocabulary: int = config.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.fingerprint = name = checkpoint.fingerprint
        """The model's name in the store."""
        self._block_tokens = block_tokens
        cache = ungrouped = None
        if store is not None:
            attach = partial(
                store.attach,
                model=name,
                block_tokens=block_tokens,
                layout=runner.layout,
                count_loads=False,
            )
            try:
                cache = attach(runner.pool.as_pages(runner.shape), store_dtype=store_dtype)
                if runner.shape.window and config.model_type in ONCE_UNGROUPED and not store_dtype:
                    ungrouped = UngroupedBlocks(
                        attach, runner.pool.kv_layers(runner.shape), [WINDOW]
                    )
            except BaseException:
                runner.close()  # It may have started a compiler.
                raise
        # Unlike the cache, it does not keep the pool's memory once the decoder is closed.
        self._index = store.index(cache.identity) if store and cache else None
        self._deletions = Deletions()
        self._grammars = GrammarCompiler(
            self.tokenizer, self._vocabulary, self.eos_token_ids, self._deletions
        )
        self._earlier_answers = EarlierAnswers() if drafts else None
        self._clear_watchers = ClearWatchers()
        self._loop: Loop | None = Loop(runner, cache, ungrouped, step_tokens, self._deletions)
        self._stop_watching = store._backend.watch_clears(self._delete) if store else lambda: None
        atexit.register(self.close)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        store: Store | None = None,
        device_size: Size = "1GiB",
        dtype: str | torch.dtype = "auto",
        *,
        device: str | torch.device | None = None,
        block_tokens: int = 16,
        step_tokens: int = 768,
        drafts: bool = True,
        store_dtype: str | None = None,
    ) -> Self:
        """Load a Hugging Face model. Raises `ModelError` if it cannot be served exactly.

        `device_size` is the size of the KV pool, which is the only tier if there is no `store`.
        `step_tokens` is the most that one forward pass computes. `drafts` checks guesses at
        several tokens in one step, which changes no answer. `store_dtype="float8"` rounds the KV
        that goes to the store, which can change answers.
        """
        device_bytes = parse_size(device_size, "device_size")
        block_tokens = whole_number(block_tokens, "block_tokens", minimum=1)
        step_tokens = whole_number(step_tokens, "step_tokens", minimum=1)
        if not isinstance(name_or_folder, str | os.PathLike):
            raise ValueError(f"name_or_folder must be text or a path, not {name_or_folder!r:.40}")
        if not isinstance(store, Store | None):
            raise ValueError(f"store must come from radixkv.open or connect, not be {store!r:.40}")
        if not isinstance(drafts, bool):
            raise ValueError(f"drafts must be True or False, not {drafts!r:.40}")
        if checked_store_dtype(store_dtype) and store is None:
            raise ValueError("store_dtype needs a store: the device tier is always exact")
        name = os.fspath(name_or_folder)
        checkpoint = load_checkpoint(name, dtype, device)
        if store is not None:
            store.name_model(checkpoint.fingerprint, [name], checkpoint.tokenizer_source)
        return cls(checkpoint, store, device_bytes, block_tokens, step_tokens, drafts, store_dtype)

    def generate(self, prompts: "Iterable[Integers | str]", **options: Any) -> list[Result]:
        """Complete each prompt, given as token ids or text. `options` are those of `Options`.

        If any prompt is bad, none is started.
        """
        generations = self.submit_many(prompts, **options)
        try:
            return [generation.result() for generation in generations]
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise

    def submit(self, prompt: "Integers | str", **options: Any) -> Generation:
        """Start one prompt and return at once, to stream its tokens or to cancel it."""
        return self._start({"prompt": prompt}, 1, options)[0]

    def submit_many(
        self, prompts: "Iterable[Integers | str]", n: int = 1, **options: Any
    ) -> list[Generation]:
        """`submit` all of the prompts or none, with `n` consecutive samples of each.

        The samples of a prompt share its blocks, take consecutive seeds, and count as one request.
        """
        prompts = listed(prompts, "prompts", "prompts, even if there is only one")
        named = {f"prompts[{i}]": prompt for i, prompt in enumerate(prompts)}
        return self._start(named, whole_number(n, "n", minimum=1), options)

    def compile_grammar(
        self, source: str | Mapping[str, Any], salt: Label = None, *, subsalt: Label = None
    ) -> Grammar:
        """For the `grammar` option, from a JSON schema or from llguidance's dialect of Lark.

        Raises `ValueError` if it is invalid, cannot be enforced, or is too large or slow. Recent
        grammars are cached, each within its `salt` and `subsalt`.
        """
        self._running()
        return self._grammars.compile(source, salt, subsalt)

    def activity(self) -> Activity:
        return self._running().activity()

    def watch_clears(self, cleared: Callable[[bytes | None], object]) -> None:
        """Call `cleared` with the salt, or None for all, whenever the store clears this model."""
        if not callable(cleared):
            raise ValueError(f"cleared must be a function, not {cleared!r:.40}")
        self._clear_watchers.add(lambda clear: cleared(clear.salt))

    def device_stats(self) -> TierStats:
        return self._running().device.stats()

    def step_status(self) -> StepStatus:
        """Which step is running, and why a faster one failed, if one did."""
        tuned = self._running().runner.tuned
        return StepStatus(tuned.kind, tuned.problem)

    def wait_for_compiler(self, timeout_s: float | None = None) -> bool:
        """Wait until no faster step is on its way. False if the time ran out first.

        Requests need not wait: a slower step serves them meanwhile.
        """
        return self._running().runner.tuned.wait(timeout_s)

    def close(self) -> None:
        """Cancel unfinished requests, wait for saves, and free the model. The store stays open."""
        loop, self._loop = self._loop, None
        if loop is not None:
            atexit.unregister(self.close)
            loop.close()
            self._grammars.close()
            self._stop_watching()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running(self) -> Loop:
        if (loop := self._loop) is None or loop.closed:
            raise Error("the decoder is closed")
        return loop

    def _delete(self, clear: Clear) -> None:
        """Once this returns, no request that begins can hit what went, and none puts it back."""
        if clear.model not in (None, self.fingerprint.encode()) or (loop := self._loop) is None:
            return
        if clear.conversation and clear.conversation.block_tokens != self._block_tokens:
            return  # It is a forget in another engine's blocks.
        self._deletions.add(deletion := Deletion(clear))
        loop.wake()
        if self._earlier_answers:  # They do not know their prompts, so a forget takes its owner's.
            self._earlier_answers.clear(deletion.covers_namespace)
        if deletion.conversation is None:
            self._clear_watchers.tell(clear)
        # The store discards covered saves and hints only until its watchers have returned.
        loop.wait_for_writes()

    def _start(
        self, prompts: "dict[str, Integers | str]", samples: int, given: dict[str, Any]
    ) -> list[Generation]:
        # Only `radixkv serve` gives one, so it is not among the options.
        source = given.pop("_source", None) or RequestSource(self._deletions.now)
        loop, options = self._running(), Options.of(given)
        if options.stop_strings and self.tokenizer is None:
            raise ValueError("stop needs a tokenizer, and this model has none")
        if options.logit_bias:
            index_array(list(options.logit_bias), "logit_bias's tokens", self._vocabulary)
        if options.grammar and options.grammar.compiler is not self._grammars:
            raise ValueError("grammar was compiled by another decoder")
        requests = [
            self._request(loop, name, prompt, options, sample, source)
            for name, prompt in prompts.items()
            for sample in range(samples)
        ]
        loop.add(requests)
        return [request.generation for request in requests]

    def _request(
        self,
        loop: Loop,
        name: str,
        prompt: "Integers | str",
        options: Options,
        sample: int,
        source: RequestSource,
    ) -> Request:
        if options.seed is not None:
            options = replace(options, seed=int(options.seed) + sample)
        tokens = self._tokens(name, prompt)
        stop_ids = frozenset(
            map(int, () if options.stop_token_ids is None else options.stop_token_ids)
        )
        stop_ids |= frozenset() if options.ignore_eos else self.eos_token_ids
        namespace = device_namespace(self._block_tokens, options.salt, options.subsalt)
        rules = LogitRules(options, tokens, stop_ids) if options.changes_logits else None
        earlier, is_for_pin = self._earlier_answers, source.is_for_pin
        # A prompt's samples count as one request.
        state = CacheState(may_decline=not is_for_pin, is_reported=is_for_pin or sample > 0)
        return Request(
            BlockTable(namespace, tokens),
            options,
            self._max_tokens(name, len(tokens), options.max_tokens),
            stop_ids,
            Sampler(options, self.device, rules),
            None if self.tokenizer is None else TextStream(self.tokenizer, options.stop_strings),
            Generation(loop.wake),
            state,
            self._last_message.start_in(tokens) if self._last_message else None,
            Drafter(earlier, namespace, tokens, options) if earlier else None,
            source.began,
            source.messages,
        )

    def _tokens(self, name: str, prompt: "Integers | str") -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise ValueError(f"{name} is text, but this model has no tokenizer")
            if has_lone_surrogate(prompt):
                raise ValueError(f"{name} has half of a surrogate pair")
            return self._tokens(name, list(self.tokenizer.encode(prompt)))
        tokens: list[int] = index_array(prompt, name, self._vocabulary).tolist()
        if not tokens:
            raise ValueError(f"{name} is empty")
        if len(tokens) > self.context_tokens:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, past the context length of {self.context_tokens}"
            )
        return tokens

    def _max_tokens(self, name: str, prompt_tokens: int, asked: int | None) -> int:
        """The last token is sampled but not computed, so it needs no position and no block."""
        in_context = self.context_tokens - prompt_tokens + 1
        on_device = self.device_tokens - prompt_tokens + 1
        count = min(in_context, max(on_device, 1) if asked is None else asked)
        if count > on_device:
            raise ValueError(
                f"{name} and max_tokens need room for {prompt_tokens + count - 1} tokens, "
                f"but device_size holds only {self.device_tokens}"
            )
        return count

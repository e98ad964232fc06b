"""Compiles a model's norms and rotary embeddings, for its graphs to capture.

transformers writes each as about ten small operators, and between them they are most of a step's
launches. They have no state and all layers share their code, so each is compiled once, however
deep the model is.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from radixkv.decoder.pool import Pool
from radixkv.decoder.step.forward import KernelForward
from radixkv.decoder.step.inputs import Inputs

ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
"""Attention layers find them among their module's globals, so that is where they are replaced."""
OPTIONS: dict[str, Any] = {"compile_threads": 1}
"""So few kernels need no pool of compiling processes."""
DYNAMO_SETTINGS = {"specialize_float": True, "recompile_limit": 256}
"""An epsilon becomes a constant. The limit counts every shape and dtype that a process has met."""

_replacing = threading.Lock()


class FusedForward:
    """A `Forward` for graphs alone, since a new kind of shape would wait for the compiler.

    The model is as it was between calls, so the plain step still checks it independently.
    """

    def __init__(self, forward: KernelForward) -> None:
        self._forward = forward
        with _replacing:
            self._parts = [
                (owner, name, _compiled(getattr(owner, name)))
                for owner, name in _fusible_parts(forward.model)
            ]

    def __call__(self, inputs: Inputs[Tensor], parts: int, pool: Pool) -> Tensor:
        with _replacing, torch._dynamo.config.patch(DYNAMO_SETTINGS), ExitStack() as stack:
            for owner, name, compiled in self._parts:
                stack.enter_context(_replaced(vars(owner), name, compiled))
            logits: Tensor = self._forward(inputs, parts, pool)
        return logits


def _fusible_parts(model: nn.Module) -> list[tuple[object, str]]:
    source = sys.modules[type(model).__module__]
    norms = [each for each in model.modules() if "RMSNorm" in type(each).__name__]
    rotations = [name for name in ROTARY_FUNCTIONS if hasattr(source, name)]
    return [*((norm, "forward") for norm in norms), *((source, name) for name in rotations)]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=True, options=OPTIONS)


@contextmanager
def _replaced(names: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = {name: names[name]} if name in names else {}
    names[name] = value
    try:
        yield
    finally:
        if before:
            names.update(before)
        else:
            del names[name]

"""What the GPU's graphs compile, traced and run here without Inductor's code for a GPU."""

import sys
from functools import partial

import pytest
import torch

from radixkv.decoder.attention.spans import Span
from radixkv.decoder.cuda import fusion
from radixkv.decoder.step.forward import KernelStep
from radixkv.decoder.step.self_check import check_step
from radixkv.engine_adapter.families import MODEL_TYPES
from tests.engine_adapter.models import save_model


@pytest.fixture
def traced(monkeypatch, cleanup):
    """Each graph that Dynamo has made."""
    graphs, real = [], torch.compile

    def trace(function, options, **settings):
        return real(function, backend=backend, **settings)

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", trace)
    cleanup.enter_context(torch._dynamo.config.patch(disable=False))
    cleanup.enter_context(torch.inference_mode())
    cleanup.callback(torch.compiler.reset)
    return graphs


@pytest.fixture
def open_fused(open_decoder, operators):
    def open_fused(**settings):
        step = open_decoder(**settings)._loop.runner.tuned._best
        fused = KernelStep(fusion.FusedForward(step.forward), step.pool, step.kernels)
        return fused, step.forward.model

    return open_fused


@pytest.mark.parametrize(
    "family",
    [
        name if name == "gemma3_text" else pytest.param(name, marks=pytest.mark.long)
        for name in MODEL_TYPES
        if name != "gpt2"  # It has neither.
    ],
)
def test_each_family_traces_whole_and_not_again_for_each_size(traced, open_fused, tmp_path, family):
    step, model = open_fused(model=save_model(tmp_path / "model", family))
    check = partial(check_step, "it", step, model, step.pool)
    check(41)
    check(1)
    assert (count := len(traced)) >= 2
    for tokens in (2, 4, 16, 24):
        check(tokens)
    assert len(traced) == count


def test_the_model_is_left_as_it_was_even_by_a_failure(traced, open_fused):
    step, model = open_fused()
    source = sys.modules[type(model).__module__]
    rotate = source.apply_rotary_pos_emb
    with pytest.raises(IndexError):
        step([Span(0, 1, [0])], [model.config.vocab_size])
    assert source.apply_rotary_pos_emb is rotate
    assert "forward" not in vars(model.model.norm)
    step([Span(0, 1, [0])], [3])
    assert ["cat" in graph.code for graph in traced] == [False, True]  # A norm, and a rotation.

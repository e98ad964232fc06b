import threading

import pytest

from radixkv.decoder.cpu import tuning
from radixkv.decoder.cpu.code_cache import CodeCache
from radixkv.decoder.cpu.kernels import load_operators
from radixkv.decoder.cuda.tuning import CudaTuning
from radixkv.decoder.runner import Runner
from radixkv.engine_adapter.families import has_experts
from radixkv.transfer.pages import Pages
from tests.engine_adapter import conftest as shared
from tests.engine_adapter.conftest import llama, plain_llama  # noqa: F401
from tests.helpers import keep_first_stages

open_any_decoder = shared.open_decoder


@pytest.fixture(scope="session")
def operators():
    """The CPU's kernels, from the user's own cache, so that only the first run compiles them."""
    if not tuning.compiler():
        pytest.skip("no C++ compiler")
    CodeCache().load(tuning.operators_name(), tuning.operators_command, load_operators)


@pytest.fixture
def step_kind(decoder_device):
    """Tests parametrize this. The compiled step adds nothing to the kernels that most could see."""
    if decoder_device == "cuda":
        return "graphs"
    return "kernels" if tuning.compiler() else "plain"


@pytest.fixture
def open_decoder(open_any_decoder, step_kind, request, monkeypatch):
    """Its decoders run the step of `step_kind` from their first request."""
    if step_kind != "plain":
        monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    if step_kind == "graphs":
        keep_first_stages(monkeypatch, CudaTuning, 2)
    if step_kind == "kernels":
        request.getfixturevalue("operators")
        keep_first_stages(monkeypatch, tuning.CpuTuning, 1)

    def open_decoder(*arguments, **settings):
        decoder = open_any_decoder(*arguments, **settings)
        decoder.wait_for_compiler()
        status = decoder.step_status()
        assert status.problem is None
        model = decoder._loop.runner.tuned._tuning._model
        may_be_uncaptured = model.device.type == "cuda" and has_experts(model)
        assert status.kind == step_kind or (may_be_uncaptured and status.kind == "kernels")
        return decoder

    return open_decoder


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each span of each forward pass."""
    steps, real = [], Runner.step

    def step(runner, spans, token_ids):
        steps.append([span.queries for span in spans])
        return real(runner, spans, token_ids)

    monkeypatch.setattr(Runner, "step", step)
    return steps


@pytest.fixture
def hold(monkeypatch, open_decoder):
    """Stops copies into ("write") or out of ("read") the pages until `go` is set."""
    reached, go = threading.Event(), threading.Event()

    def hold(direction):
        real = getattr(Pages, direction)

        def held(*arguments):
            reached.set()
            go.wait()
            real(*arguments)

        monkeypatch.setattr(Pages, direction, held)
        return reached, go

    yield hold
    go.set()

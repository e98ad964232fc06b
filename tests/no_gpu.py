"""Runs the GPU's code on a CPU: Triton in its interpreter, and graphs as recorded operators."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radixkv.decoder import tuned_step
from radixkv.decoder.cuda import tuning
from tests.helpers import keep_first_stages

triton = pytest.importorskip("triton")
attention = pytest.importorskip("radixkv.decoder.cuda.attention")
recurrence = pytest.importorskip("radixkv.decoder.cuda.recurrence")
float8_kernel = pytest.importorskip("radixkv.transfer.float8_kernel")
interpreter = pytest.importorskip("triton.runtime.interpreter")

KERNELS = {
    attention: ("store_entries", "attend_task", "merge_parts"),
    recurrence: ("convolve", "scan"),
    float8_kernel: ("convert_groups",),
}


class Launcher:
    """Stands in for a kernel."""

    def __init__(self, launch):
        self._launch = launch

    def __getitem__(self, grid):
        return lambda *arguments, **options: self._launch(grid, arguments, options)


def interpret_triton(monkeypatch):
    """Its own switch works only before it is imported, and other tests need its compiler."""

    def call_helper(helper, *arguments, **options):  # Such as `tl.max`.
        scope = interpreter._patch_lang(helper.fn)
        try:
            return interpreter.InterpretedFunction(helper.fn).rewrite()(*arguments, **options)
        finally:
            scope.restore()

    def patch_tensor(tensor, scope, real=interpreter._patch_lang_tensor):
        real(tensor, scope)  # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def launcher(kernel):
        def launch(grid, arguments, options):
            Recording.run(lambda: kernel[grid](*arguments, **options))

        return Launcher(launch)

    monkeypatch.setattr(triton.JITFunction, "__call__", call_helper)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    for module, names in KERNELS.items():
        for name in names:
            kernel = interpreter.InterpretedFunction(getattr(module, name).fn)
            monkeypatch.setattr(module, name, launcher(kernel))


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory, and none of the Python around."""

    current = None

    def __init__(self):
        super().__init__()
        self._calls = []

    @classmethod
    def capture(cls, work):
        with cls() as cls.current:
            work()
        recording, cls.current = cls.current, None
        return lambda: [call() for call in recording._calls]

    @classmethod
    def run(cls, launch):
        if (recording := cls.current) is None:
            launch()
        else:
            recording._calls.append(launch)  # As on a GPU, it does not run while it is captured.

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} waits for the GPU"
        assert operator is not torch.ops.aten.nonzero.default, f"{operator} waits for the GPU"
        result = operator(*args, **kwargs or {})

        def again():
            fresh = operator(*args, **kwargs or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._calls.append(again)
        return result


def tune_as_if_on_cuda(monkeypatch, buckets=(1, 4, 8)):
    """New decoders on the CPU take the GPU's stages."""
    interpret_triton(monkeypatch)
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    monkeypatch.setattr(tuned_step, "CpuTuning", tuning.CudaTuning)
    monkeypatch.setattr(tuning, "CudaCapture", lambda: Recording.capture)
    monkeypatch.setattr(tuning, "BUCKETS", buckets)
    keep_first_stages(monkeypatch, tuning.CudaTuning, 2)  # A recording cannot see compiled code.
    properties = SimpleNamespace(multi_processor_count=4, major=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


def compile_for(monkeypatch, capability, cache):
    """Makes a kernel's `warmup` compile for a GPU that need not be there."""
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target,
        get_current_stream=lambda _: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))

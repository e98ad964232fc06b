"""Makes the GPU's faster steps: the kernels alone, graphs around them, and fused graphs."""

import torch
import transformers

from radixkv.decoder.cuda.fusion import FusedForward
from radixkv.decoder.cuda.graphs import BUCKETS, CudaCapture, GraphStep
from radixkv.decoder.pool import Pool
from radixkv.decoder.step.forward import Forward, KernelForward, KernelStep
from radixkv.decoder.step.self_check import check_kernels, check_step, most_checked_tokens
from radixkv.decoder.step.stage import Stage, StageUnavailable
from radixkv.engine_adapter.cache_shape import cache_shape
from radixkv.engine_adapter.families import has_experts


class CudaTuning:
    """All stages are made before the first request, since their checks use the pool itself."""

    def __init__(self, model: transformers.PreTrainedModel, pool: Pool) -> None:
        self._model, self._pool = model, pool

    def stages(self) -> list[Stage]:
        return [
            Stage("kernels", self._kernel_step),
            Stage("graphs", lambda: self._graph_step(self._forward)),
            Stage("compiled", lambda: self._graph_step(FusedForward(self._forward))),
        ]

    def cancel(self) -> None:
        """There is nothing in the background."""

    def _kernel_step(self) -> KernelStep:
        from radixkv.decoder.cuda.kernels import triton_kernels  # It imports Triton.

        model, pool = self._model, self._pool
        processors = torch.cuda.get_device_properties(pool.device).multi_processor_count
        kernels = triton_kernels(cache_shape(model.config), model.dtype, processors)
        check_kernels(kernels, model, pool.block_tokens)
        self._forward = KernelForward(model, kernels)
        self._uncaptured = KernelStep(self._forward, pool, kernels)
        tokens = min(most_checked_tokens(model, pool), 40)
        check_step("the step", self._uncaptured, model, pool, tokens)
        return self._uncaptured

    def _graph_step(self, forward: Forward) -> GraphStep:
        model, pool = self._model, self._pool
        if has_experts(model):
            if not _groups_products_natively(model):
                raise StageUnavailable(
                    "a mixture of experts is captured only in bfloat16 on sm_90 or sm_100"
                )
            # For few tokens transformers would copy the experts out, to save launches.
            model.set_experts_implementation("grouped_mm")
        sizes = [size for size in BUCKETS if size <= most_checked_tokens(model, pool)]
        step = GraphStep(self._uncaptured, forward, sizes, model.config.vocab_size, CudaCapture())
        for smaller, size in zip([0, *sizes], sizes, strict=False):  # Each with its most padding.
            what = f"the graph of {size} tokens"
            check_step(what, step, model, pool, smaller + 1, twin=step.without_replay)
        check_step("a padded step", step, model, pool, min(sizes[-1], 3))
        return step


def _groups_products_natively(model: transformers.PreTrainedModel) -> bool:
    """Otherwise torch loops over the experts on the host, by counts that it has to wait for."""
    major = torch.cuda.get_device_properties(model.device).major
    return model.dtype == torch.bfloat16 and major in (9, 10)

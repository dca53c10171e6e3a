"""Prefill for Hopper: a persistent, warp-specialised kernel.

One CTA per multiprocessor takes work items from the scheduler's queues, longest first. Some CTAs start on the
compute-bound queue and the others on the memory-bound one, so a mixed batch keeps the tensor cores and memory busy at
once. A CTA whose queue is empty helps with the other. Each CTA has three warpgroups:

- The producers fill pipelines of tiles in shared memory, running ahead into the next work item. Two warps take the
  work items and load Q and K. Two more load V, so that neither pipeline waits for room in the other.
  Tiles come by TMA, one box per page, or by `cp.async` if pages are small. Pages of one key come by TMA too wherever
  they are consecutive, as an engine allocates most of a prompt's. A tile of V with unused rows always comes by
  `cp.async`, which writes zeros in their place: a weight of 0 times a NaN there would be NaN.
- Two consumers take 64 rows each. A consumer computes one tile's softmax while the tensor cores multiply the previous
  tile's P by V.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnhub.core.spec import Spec
from attnhub.kernels import compat
from attnhub.kernels.attention.config import Sm90Config
from attnhub.kernels.attention.params import CacheStrides, Params, StepParams, Tensors, rebuilt
from attnhub.kernels.attention.program import Descriptors, EntryPoint
from attnhub.kernels.attention.sm90.consumer import consume
from attnhub.kernels.attention.sm90.copies import BOX_LAYOUT, PANEL
from attnhub.kernels.attention.sm90.pipeline import Pipelines, make_pipeline, make_work_pipeline
from attnhub.kernels.attention.sm90.producer import produce_qk, produce_v
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.compat import gdc_launch_dependents
from attnhub.kernels.launch import Typed

# Registers for one thread of each of the three warpgroups: 65,536 / 384 threads, rounded down to 168, times three.
_REGISTERS = gl.constexpr(504)


@gluon.jit
def prefill_sm90(
    tensors: Tensors,
    params: Params,
    work: WorkList,
    step: StepParams,
    k_descriptor: tma.tensor_descriptor,
    v_descriptor: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    gdc_launch_dependents(C.pdl)
    params = rebuilt(params.q, params.k, params.v, params.out, params[4:])
    pipelines = Pipelines(
        q=make_pipeline(C.q_stages, C.tile_rows, C.head_tile, C.head_rest, C),
        k=make_pipeline(C.num_stages, C.tile_keys, C.head_tile, C.head_rest, C),
        v=make_pipeline(C.num_stages, C.tile_keys, C.value_tile, 0, C),
        work=make_work_pipeline(),
    )
    producer_registers: gl.constexpr = _REGISTERS - 2 * C.consumer_registers
    gl.warp_specialize(
        [
            (consume, (pipelines, tensors, params, work, gl.constexpr(0), C)),
            (consume, (pipelines, tensors, params, work, gl.constexpr(1), C)),
            (produce_qk, (k_descriptor, pipelines, tensors, params, work, C)),
            (produce_v, (v_descriptor, pipelines, tensors, params, work, C)),
        ],
        [4, 2, 2],
        [C.consumer_registers, producer_registers, producer_registers],
    )


def _descriptor(base: torch.Tensor, shape: list[int], strides: CacheStrides, config: Sm90Config) -> object:
    """K or V as `[page, head, token, d]`. A ragged cache is one page, whose stride may be any that TMA accepts."""
    in_order = [strides.page or strides.token, strides.head, strides.token, 1]
    return compat.tma_descriptor(base, shape, in_order, [1, 1, config.box, PANEL.value], BOX_LAYOUT.value)


def _descriptor_types(spec: Spec, config: Sm90Config) -> tuple:
    if not config.box:
        return None, None
    base = torch.empty(8, dtype=spec.dtype, device="cpu")
    example = _descriptor(base, [1, 1, 1, 8], CacheStrides(page=8, token=8, head=8, block=0, dim=1), config)
    return (Typed(None, compat.descriptor_type(example)),) * 2


def _bind_descriptors(spec: Spec, config: Sm90Config, params: Params, k: torch.Tensor, v: torch.Tensor) -> Descriptors:
    if not config.box:
        return lambda k, v: (None, None)
    lead = [params.pages, spec.kv_heads, params.page_size]
    k_strides, v_strides = params.k, params.v
    if config.runs:  # The whole cache is described as one page.
        lead.reverse()
        k_strides, v_strides = (each._replace(token=each.page) for each in (k_strides, v_strides))
    of_k = compat.descriptors_like(_descriptor(k, [*lead, spec.head_dim], k_strides, config))
    of_v = compat.descriptors_like(_descriptor(v, [*lead, spec.value_dim], v_strides, config))
    return lambda k, v: (of_k(k), of_v(v))


ENTRY = EntryPoint(prefill_sm90, descriptor_types=_descriptor_types, bind_descriptors=_bind_descriptors)

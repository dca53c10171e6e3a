"""The kernels for Hopper, which are persistent and warp-specialised. One CTA runs on each multiprocessor.

- The producers fill pipelines of tiles in shared memory, running ahead into the next work item. Two warps take the
  work items and load Q and K. Two more load V, so that neither pipeline waits for room in the other.
  Tiles come by TMA, one box per page, or by `cp.async` if pages are small. Pages of one key come by TMA too wherever
  they are consecutive, as an engine allocates most of a prompt's. A tile of V with unused rows always comes by
  `cp.async`, which writes zeros in their place: a weight of 0 times a NaN there would be NaN.
- In `attend_sm90`, two or three consumers take 64 rows each.
- In `attend_wide_sm90`, three consumers work on the same 64 rows, as `wide` describes.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnhub.core.bounded import Bounded
from attnhub.core.spec import Spec
from attnhub.kernels import compat
from attnhub.kernels.attention.params import CacheStrides, Params, StepParams, Tensors, rebuilt
from attnhub.kernels.attention.program import Descriptors, EntryPoint
from attnhub.kernels.attention.sm90.config import Sm90Config
from attnhub.kernels.attention.sm90.consumer import consume
from attnhub.kernels.attention.sm90.copies import BOX_LAYOUT, PANEL
from attnhub.kernels.attention.sm90.pipeline import Pipelines, make_kv_pipeline, make_q_pipeline, make_work_pipeline
from attnhub.kernels.attention.sm90.producer import produce_qk, produce_v
from attnhub.kernels.attention.sm90.totals import allocate_totals
from attnhub.kernels.attention.sm90.wide import accumulate, make_pipelines, make_weights_pipeline, score
from attnhub.kernels.attention.work_list import WorkList
from attnhub.kernels.compat import gdc_launch_dependents
from attnhub.kernels.launch import Typed

_LAYERS = 256  # More caches of one shape than a model has.


@gluon.jit
def attend_sm90(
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
    consumers: gl.constexpr = C.mma_rows // 64
    pipelines = Pipelines(
        q=make_q_pipeline(C),
        k=make_kv_pipeline(C.num_stages, C.head_tile, C.head_rest, consumers, C),
        v=make_kv_pipeline(C.num_stages, C.value_tile, 0, consumers, C),
        work=make_work_pipeline(consumers + 1),
    )
    k_staging = make_kv_pipeline(C.fp8_stages, C.k_columns.tile, 0, 0, C) if C.fp8_stages else pipelines.k
    v_staging = make_kv_pipeline(C.fp8_stages, C.v_columns.tile, 0, 0, C) if C.fp8_stages else pipelines.v
    totals = allocate_totals(C) if C.segment_keys else pipelines.q.tiles
    if consumers == 2:
        gl.warp_specialize(
            [
                (consume, (pipelines, totals, tensors, params, work, gl.constexpr(0), C)),
                (consume, (pipelines, totals, tensors, params, work, gl.constexpr(1), C)),
                (produce_qk, (k_descriptor, pipelines, k_staging, tensors, params, work, C)),
                (produce_v, (v_descriptor, pipelines, v_staging, tensors, params, work, C)),
            ],
            [4, 2, 2],
            [C.consumer_registers, C.producer_registers, C.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipelines, totals, tensors, params, work, gl.constexpr(0), C)),
                (consume, (pipelines, totals, tensors, params, work, gl.constexpr(1), C)),
                (consume, (pipelines, totals, tensors, params, work, gl.constexpr(2), C)),
                (produce_qk, (k_descriptor, pipelines, k_staging, tensors, params, work, C)),
                (produce_v, (v_descriptor, pipelines, v_staging, tensors, params, work, C)),
            ],
            [4, 4, 2, 2],
            [C.consumer_registers, C.consumer_registers, C.producer_registers, C.producer_registers],
        )


@gluon.jit
def attend_wide_sm90(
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
    pipelines, weights = make_pipelines(C), make_weights_pipeline(C)
    gl.warp_specialize(
        [
            (score, (pipelines, weights, tensors, params, work, C)),
            (accumulate, (pipelines, weights, tensors, params, work, gl.constexpr(0), C)),
            (accumulate, (pipelines, weights, tensors, params, work, gl.constexpr(1), C)),
            (produce_qk, (k_descriptor, pipelines, pipelines.k, tensors, params, work, C)),
            (produce_v, (v_descriptor, pipelines, pipelines.v, tensors, params, work, C)),
        ],
        [4, 4, 2, 2],
        [C.consumer_registers, C.consumer_registers, C.producer_registers, C.producer_registers],
    )


def _descriptor(base: torch.Tensor, shape: list[int], strides: CacheStrides, config: Sm90Config) -> object:
    """K or V as `[page, head, token, d]`. A ragged cache is one page, whose stride may be any that TMA accepts."""
    in_order = [strides.page or strides.token, strides.head, strides.token]
    if config.fp8:  # It is copied as 16-bit pairs.
        base, shape, in_order = base.view(torch.float16), [*shape[:-1], shape[-1] // 2], [x // 2 for x in in_order]
    return compat.tma_descriptor(base, shape, [*in_order, 1], [1, 1, config.box, PANEL.value], BOX_LAYOUT.value)


def _descriptor_types(spec: Spec, config: Sm90Config) -> tuple:
    if not config.box:
        return None, None
    base = torch.empty(16, dtype=spec.kv_dtype, device="cpu")
    example = _descriptor(base, [1, 1, 1, 16], CacheStrides(page=16, token=16, head=16, block=0, dim=1), config)
    return (Typed(None, compat.descriptor_type(example)),) * 2


def _bind_descriptors(
    spec: Spec, config: Sm90Config, params: Params, k: torch.Tensor, v: torch.Tensor, encode: compat.Encode | None
) -> Descriptors:
    if not config.box:
        return lambda k, v: (None, None)
    lead = [params.pages, spec.kv_heads, params.page_size]
    k_strides, v_strides = params.k, params.v
    if config.runs:  # The whole cache is described as one page.
        lead.reverse()
        k_strides, v_strides = (each._replace(token=each.page) for each in (k_strides, v_strides))
    of_k = compat.descriptors_like(_descriptor(k, [*lead, spec.head_dim], k_strides, config))
    of_v = compat.descriptors_like(_descriptor(v, [*lead, spec.value_dim], v_strides, config))
    if encode is None:
        return lambda k, v: (of_k(k), of_v(v))
    encoded: Bounded[tuple[int, int], tuple] = Bounded(_LAYERS)

    def descriptors(k: torch.Tensor, v: torch.Tensor) -> tuple:
        """Once encoded, they depend on a tensor's address alone, and do not keep it alive."""
        addresses = (k.data_ptr(), v.data_ptr())
        return encoded.get(addresses) or encoded.put(addresses, encode(of_k(k), of_v(v)))

    return descriptors


ENTRY = EntryPoint(attend_sm90, descriptor_types=_descriptor_types, bind_descriptors=_bind_descriptors)
WIDE_ENTRY = ENTRY._replace(fn=attend_wide_sm90)

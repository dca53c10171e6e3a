"""Prefill for Hopper, in Gluon.

One persistent program a multiprocessor takes records from the schedule's queues, longest first. Some programs start on
the queue that the tensor cores bound and the others on the one that memory bounds, so a mixed batch uses both at once;
a program whose queue is empty helps with the other. Three warpgroups share a program:

- The loaders fill rings of tiles in shared memory, running ahead into the next record. Two warps take the records and
  load Q and K; two more load V, so that neither ring ever waits for room in the other.
  Tiles come by TMA, one box a page, or by `cp.async` if pages are small. So does a tile of V that holds unused rows,
  since `cp.async` can write zeros in their place, and their NaN must not meet a weight of 0.
- Two consumers take 64 rows each. While the tensor cores multiply one tile's P by V and the next tile's Q by K, a
  consumer computes the softmax in between.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnhub.kernels import pieces as shared
from attnhub.kernels.hopper.consumer import consume
from attnhub.kernels.hopper.loader import load_keys, load_values
from attnhub.kernels.hopper.rings import Rings, make_item_ring, make_ring
from attnhub.kernels.launch import admit_next
from attnhub.kernels.pieces import Buffers, Sizes, Tensors
from attnhub.kernels.schedule import WorkList


@gluon.jit
def attend(
    tensors: Tensors,
    sizes: Sizes,
    work: WorkList,
    buffers: Buffers,
    k_boxes: tma.tensor_descriptor,
    v_boxes: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    admit_next(C.overlap)
    sizes = shared.regroup(sizes.q, sizes.k, sizes.v, sizes.out, sizes[4:])
    rings = Rings(
        make_ring(C.q_stages, C.tile_rows, C.head_tile, C.head_rest, C),
        make_ring(C.stages, C.tile_keys, C.head_tile, C.head_rest, C),
        make_ring(C.stages, C.tile_keys, C.value_tile, 0, C),
        make_item_ring(),
    )
    gl.warp_specialize(
        [
            (consume, (rings, tensors, sizes, work, buffers, gl.constexpr(0), C)),
            (consume, (rings, tensors, sizes, work, buffers, gl.constexpr(1), C)),
            (load_keys, (k_boxes, rings, tensors, sizes, work, buffers, C)),
            (load_values, (v_boxes, rings, tensors, sizes, work, buffers, C)),
        ],
        [4, 2, 2],
        [C.consumer_registers, 504 - 2 * C.consumer_registers, 504 - 2 * C.consumer_registers],
    )

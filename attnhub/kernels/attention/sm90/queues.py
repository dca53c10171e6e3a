"""How a persistent CTA finds its work items: in its even share, or else in the scheduler's two queues.

Some CTAs start on the compute-bound queue and the others on the memory-bound one, so a mixed batch keeps the tensor
cores and memory busy at once. A CTA whose queue is empty helps with the other. Where a short window makes every work
item short, asking a queue would take a good part of its time, so they are dealt round-robin instead.

A work ID is a work item's index times the number of slices, plus a slice: one KV head, and one CTA's rows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.kernels.attention.work_list import (
    COMPUTE_BOUND,
    COMPUTE_BOUND_CTAS,
    FINISHED_CTAS,
    LONGEST,
    MEMORY_BOUND,
    QUEUE_COUNTERS,
    WorkItem,
    WorkList,
    item_and_slice,
    read_item,
)
from attnhub.kernels.compat import gdc_wait

LONG_L2_GROUP = gl.constexpr(128)  # About one wave of CTAs.


class Queues(NamedTuple):
    """The header's words that taking a work item needs."""

    compute_bound: Any
    memory_bound: Any
    compute_bound_ctas: Any
    l2_group: Any
    counters: Any


@gluon.jit
def read_work(work: WorkList, work_id: gl.tensor, C: gl.constexpr) -> tuple:
    """A work item, cut to this CTA's rows, and its KV head."""
    item = read_item(work, work_id // (C.head_slices * C.row_slices))
    if C.row_slices > 1:
        skipped = work_id // C.head_slices % C.row_slices * C.mma_rows
        row = item.row + skipped
        item = WorkItem(
            q_start=item.q_start,
            row=row,
            row_end=gl.minimum(item.row_end, row + C.mma_rows),
            q_position=item.q_position,
            seq=item.seq,
            base=item.base,
            key_start=item.key_start,
            key_end=gl.where(row < item.row_end, item.key_end, item.key_start),
            kv_start=item.kv_start,
            kv_end=item.kv_end,
            tokens=item.tokens,
            slot=gl.where(item.slot < 0, -1, item.slot + skipped),
            first_slot=item.first_slot,
            num_splits=item.num_splits,
            counter=item.counter,
            has_prefix=item.has_prefix,
        )
    return item, work_id % C.head_slices


@gluon.jit
def _work_id(queues: Queues, queue: gl.tensor, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The work ID at `number` in a queue, or -1 past its end."""
    index, head = item_and_slice(number, queues.compute_bound, C.head_slices, queues.l2_group)
    work_id = gl.where(queue == 0, index * C.head_slices + head, queues.compute_bound * C.head_slices + number)
    return gl.where(
        number < gl.where(queue == 0, queues.compute_bound, queues.memory_bound) * C.head_slices, work_id, -1
    )


@gluon.jit
def _in_both(queues: Queues, number: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The work ID at `number` in the two queues, laid end to end."""
    rest = number - queues.compute_bound * C.head_slices
    return _work_id(queues, (rest >= 0).to(gl.int32), gl.where(rest >= 0, rest, number), C)


@gluon.jit
def _take(queues: Queues, queue: gl.tensor, C: gl.constexpr) -> tuple:
    """The next work ID, from the other queue once this one is empty, and the queue to ask next time.

    Each CTA's first work ID follows from its index, so the counters start after those.
    """
    work_id, tries = gl.to_tensor(-1), gl.to_tensor(0)
    while (work_id < 0) & (tries < 2):
        given = gl.where(queue == 0, queues.compute_bound_ctas, gl.num_programs(0) - queues.compute_bound_ctas)
        work_id = _work_id(queues, queue, given + gl.atomic_add(queues.counters + queue, 1, sem="relaxed"), C)
        queue ^= (work_id < 0).to(gl.int32)
        tries += 1
    return work_id, queue


@gluon.jit
def first_work(work: WorkList, C: gl.constexpr) -> tuple:
    """Waits for the kernel ahead. Returns a work ID, and the two arguments that `next_work` needs."""
    header = work.header
    queues = Queues(
        compute_bound=gl.load(header + COMPUTE_BOUND),
        memory_bound=gl.load(header + MEMORY_BOUND),
        compute_bound_ctas=gl.load(header + COMPUTE_BOUND_CTAS),
        l2_group=gl.where(gl.load(header + LONGEST) > C.l2_key_tiles, LONG_L2_GROUP, C.l2_group),
        counters=header + QUEUE_COUNTERS,
    )
    if C.even_shares:
        slices: gl.constexpr = C.head_slices * C.row_slices
        share = work.shares + gl.program_id(0) // slices * 2
        end, count = gl.load(share), gl.load(share + 1)
        work_id, cursor = gl.where(count > 0, (end - count) * slices + gl.program_id(0) % slices, -1), count
        gdc_wait(C.pdl)
    elif C.round_robin:
        work_id, cursor = _in_both(queues, gl.program_id(0), C), gl.program_id(0)
        gdc_wait(C.pdl)
    else:
        cursor = (gl.program_id(0) >= queues.compute_bound_ctas).to(gl.int32)
        work_id = _work_id(queues, cursor, gl.program_id(0) - cursor * queues.compute_bound_ctas, C)
        gdc_wait(C.pdl)
        if work_id < 0:
            work_id, cursor = _take(queues, cursor ^ 1, C)
    return work_id, cursor, queues


@gluon.jit
def next_work(work_id: gl.tensor, cursor: gl.tensor, queues: Queues, C: gl.constexpr) -> tuple:
    """`cursor` is how many work items were left in the share, the last round-robin number, or the queue to ask."""
    if C.even_shares:
        work_id, cursor = gl.where(cursor > 1, work_id + C.head_slices * C.row_slices, -1), cursor - 1
    elif C.round_robin:
        cursor += gl.num_programs(0)
        work_id = _in_both(queues, cursor, C)
    else:
        work_id, cursor = _take(queues, cursor, C)
    return work_id, cursor


@gluon.jit
def end_work(work: WorkList, C: gl.constexpr) -> None:
    """The last CTA to find both queues empty resets them for the next layer."""
    if not (C.even_shares or C.round_robin) and gl.atomic_add(work.header + FINISHED_CTAS, 1) == gl.num_programs(0) - 1:
        for word in gl.static_range(3):  # Both counters, and FINISHED_CTAS.
            gl.store(work.header + QUEUE_COUNTERS + word, 0)

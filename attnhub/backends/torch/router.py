"""Sends each sub-batch down the fastest path that takes it: `decode` or `prompts` on the CPU, and otherwise `tiles`.

`tiles` also computes again whatever the other two could not get right.
"""

import torch

from attnhub.backends.torch import decode, fused, prompts, tiles
from attnhub.backends.torch.layer import LayerArgs
from attnhub.backends.torch.memory import CacheRows
from attnhub.backends.torch.schedule import Schedule
from attnhub.core.spec import Spec

# Under a scale outside this range, q.k can overflow or underflow float32 and leave no trace in the LSE.
_MIN_SCALE, _MAX_SCALE = 1e-30, 1e30


def _is_extreme(scale: float | torch.Tensor) -> bool:
    if isinstance(scale, torch.Tensor):
        return any(map(_is_extreme, scale.flatten().tolist()))
    return bool(scale) and not _MIN_SCALE <= abs(scale) <= _MAX_SCALE


class Router:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._spec = spec
        self.budget = tiles.budget_for(spec, device)
        self._kernel = fused.kernel_for(spec) if device.type == "cpu" else None
        self._tiler = tiles.Tiler(spec, self.budget, self._kernel)
        self._matmul = tiles.Tiler(spec, self.budget, None)  # The fused kernel takes only one scale for all heads.
        self._causal = prompts.fits(spec)

    def run(self, schedule: Schedule, args: LayerArgs) -> None:
        rows, gathered = schedule.gathered_rows, args
        if rows is not None:
            gathered = args._replace(
                q=args.q.index_select(0, rows),
                out=args.out.new_empty((len(rows), *args.out.shape[1:])),
                lse=None if args.lse is None else args.lse.new_empty((len(rows), self._spec.q_heads)),
                lse_error=None if args.lse_error is None else args.lse_error.index_select(0, rows),
            )
        float64 = args.q.is_cpu and _is_extreme(args.scale)
        if self._kernel and not float64 and isinstance(args.scale, float):
            self._run_fused(self._kernel, schedule, args, gathered)
        elif schedule.subs:
            slopes = schedule.by_sub_batch(args.slopes) if args.slopes is not None and args.slopes.ndim == 2 else ()
            for index, sub in enumerate(schedule.subs):
                own = gathered if sub.gathers_q else args
                self._matmul.run(schedule, sub, own._replace(slopes=slopes[index]) if slopes else own, float64=float64)
        if rows is not None:
            args.out[rows] = gathered.out
            for target, result in ((args.lse, gathered.lse), (args.lse_error, gathered.lse_error)):
                if target is not None and result is not None:
                    target[rows] = result

    def _run_fused(self, kernel: fused.CpuKernel, schedule: Schedule, args: LayerArgs, gathered: LayerArgs) -> None:
        spec, decodes = self._spec, self._decodes(schedule, args.k, args.v)
        causal = self._causal and float(args.scale) > 0  # The kernel applies its causal mask before the scale.
        packed = causal and spec.kv == "ragged" and spec.kv_dtype == spec.dtype
        finished = prompts.run_packed(kernel, schedule.subs, args) if packed else ()
        for index, sub in enumerate(schedule.subs):
            if index in finished:
                continue
            own = gathered if sub.gathers_q else args
            if prepared := decodes[index]:
                done = prepared.run(kernel, spec, own)
            else:
                done = causal and prompts.takes(spec, sub) and prompts.run(kernel, spec, schedule, sub, own)
            if not done:
                self._tiler.run(schedule, sub, own)

    def _decodes(self, schedule: Schedule, k: CacheRows, v: CacheRows) -> list[decode.Decode | None]:
        """For each sub-batch, its `Decode` if it can have one. Layers whose caches have equal strides share them."""
        key = (k.view.shape, k.runs, v.runs)
        decodes = schedule.prepared.get(key)
        if decodes is None:
            fits = decode.fits(self._spec, schedule, k, v)
            decodes = schedule.prepared[key] = [
                decode.Decode(schedule, sub, k, v, self.budget.gather)
                if fits and sub.queries == 1 and sub.page is None
                else None
                for sub in schedule.subs
            ]
        return decodes

"""Compile the attention kernels for targets that are not present, and print what they need as JSON.

It is a process of its own because the other tests run Triton under its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from attnhub import Spec
from attnhub.kernels import arguments, launch, programs
from attnhub.tensors import NO_EXTRAS, Extras

USUAL = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16, "page_size": 16}
EVERY_OPTION = {"layout": "blocked", "sliding_window": 99, "softcap": 30.0, "alibi": True, "sinks": True}
SPECS = {
    "usual": Spec(**USUAL),
    "every option": Spec(**USUAL | EVERY_OPTION | {"head_dim": 80, "kv_dtype": torch.float8_e4m3fn}),
    "largest": Spec(q_heads=16, kv_heads=1, head_dim=576, dtype=torch.float32, kv="ragged"),
}


def operands(spec):
    heads, dim = spec.kv_heads, spec.head_dim
    k_shape = v_shape = (4, 16, heads, dim) if spec.page_size else (64, heads, dim)
    if spec.layout == "blocked":
        k_shape, v_shape = (4, heads, dim // 16, 16, 16), (4, heads, dim, 16)
    q, a_head = torch.empty(4, spec.q_heads, dim, dtype=spec.dtype), torch.empty(spec.q_heads)
    k, v = (torch.empty(shape, dtype=spec.kv_dtype) for shape in (k_shape, v_shape))
    return arguments.Operands(q, k, v, q, Extras(a_head, a_head, a_head[:1], a_head[:1]) if spec.alibi else NO_EXTRAS)


def machine_code(cubin):
    """16-bit stores, and for each consumer the exponentials that run while the tensor cores multiply P by V."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    between_waits = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)
    return {"narrow stores": sass.count("STG.E.U16"), "overlapped": [part.count("MUFU.EX2") for part in between_waits]}


def compile_all(arch):
    target = launch.described(arch)
    found = {"schedule": {"shared": programs.scheduler(target).shared}}
    for name, spec in SPECS.items():
        call = operands(spec)
        memory = arguments.Memory.of(spec, call)
        for kind, program in (
            ("decode", programs.narrow(spec, call, memory, target, spec.group)),
            ("prefill", programs.wide(spec, call, memory, target)),
        ):
            shared = max(program.attend.shared, program.combine.shared)
            found[f"{name} {kind}"] = {"shared": shared, "gluon": program.config.hopper}
            if program.config.hopper:
                found[f"{name} {kind}"] |= machine_code(program.attend.compiled.asm["cubin"])
    return found


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1])))

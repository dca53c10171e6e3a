"""Compile the attention kernels for a target that is not present, and print what came out as JSON.

It is a process of its own because the other tests run Triton under its interpreter. torch's default dtype and device
are unusual from before the import, and autocast is on, so that any leak of them shows in the signatures.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

USUAL = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": torch.float16, "page_size": 16}
EVERY_OPTION = {"layout": "blocked", "sliding_window": 99, "softcap": 30.0, "alibi": True, "sinks": True}
MASKS = {"key_ranges": True, "tree_mask": True}
EVERY_OPTION |= MASKS
SPECS = {
    "usual": USUAL,
    "every option": USUAL | EVERY_OPTION | {"head_dim": 80, "dtype": torch.bfloat16, "kv_dtype": torch.float8_e4m3fn},
    "largest": {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "dtype": torch.float32, "kv": "ragged"},
}
SM90_SPECS = {
    "tma": USUAL | {"dtype": torch.bfloat16, "page_size": 64, "sliding_window": 99, "softcap": 30.0},
    "fp8 drafts": USUAL | {"dtype": torch.bfloat16, "kv_dtype": torch.float8_e4m3fn, "q_heads": 256, "max_q_len": 5},
    "invariant 64": USUAL | {"head_dim": 64, "batch_invariant": True},
    "512": USUAL | MASKS | {"head_dim": 512},
    "mla": USUAL | {"q_heads": 128, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "page_size": 64, "max_q_len": 1},
}
LATENT = USUAL | {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512}
SPARSE_SPECS = {"sparse blocked": USUAL | {"layout": "blocked", "softcap": 30.0}}
SM90_SPARSE_SPECS = {
    "sparse": LATENT,
    "sparse fp8": LATENT | {"kv_dtype": torch.float8_e4m3fn},
    "sparse 128": LATENT | {"q_heads": 128},
}


def operands(spec):
    from attnhub.core.tensors import NO_EXTRAS, Extras

    heads, dim = spec.kv_heads, spec.head_dim
    k_shape = v_shape = (4, spec.page_size, heads, dim) if spec.page_size else (64, heads, dim)
    if spec.layout == "blocked":
        k_shape, v_shape = (4, heads, dim // 16, 16, 16), (4, heads, dim, 16)
    q = torch.empty(4, spec.q_heads, dim, dtype=spec.dtype, device="cpu")
    k, v = (torch.empty(shape, dtype=spec.kv_dtype, device="cpu") for shape in (k_shape, v_shape))
    v = k[..., : spec.value_dim] if spec.value_dim < dim else v
    per_head = torch.empty(spec.q_heads, dtype=torch.float32, device="cpu")
    return (
        q,
        k,
        v,
        q[..., : spec.value_dim],
        Extras(per_head, per_head, per_head[:1], per_head[:1]) if spec.alibi else NO_EXTRAS,
    )


def machine_code(cubin, ptx):
    """Counts that show whether the compiler kept what the Hopper kernel's speed depends on."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    # For each consumer, the code that runs while the tensor cores multiply P by V.
    overlapped = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)
    counts = {name: [part.count(name) for part in overlapped] for name in ("MUFU.EX2", "FFMA", "LDL")}
    # One thread arrives for its warps, so the last thing that it waited for must have been those warps.
    events = re.findall(
        r"bar(?:rier)?\.sync|mbarrier\.arrive\.shared|wgmma\.wait_group|cp\.async\.mbarrier|[ls][dt]\.shared", ptx
    )
    counts["before arrivals"] = sorted({a for a, b in itertools.pairwise(events) if b == "mbarrier.arrive.shared"})
    # Short of registers, ptxas waits after every matrix instruction.
    counts["products per wait"] = sass.count("HGMMA") / sass.count("DEPBAR.LE gsb0")
    issuing = re.findall(r"WARPGROUP.ARRIVE(.*?)DEPBAR.LE gsb0", sass, re.DOTALL)
    counts["spills between products"] = max(part.count("LDL") for part in issuing)
    return counts | {"16-bit stores": sass.count("STG.E.U16"), "spills": sass.count("LDL")}


def barriers(ttgir):
    """For each allocation of mbarriers, whether the warps are given it. Otherwise its memory may go to a tile."""
    given = re.findall(r"%\w+", " ".join(re.findall(r"ttg\.warp_specialize.*", ttgir)))
    return [name in given for name in re.findall(r"(%\w+) = ttg\.local_alloc .*x1xi64", ttgir)]


def describe(kernel, built):
    code = built.attend.binary.asm
    found = {
        "kernel": kernel.name,
        "shared": max(built.attend.shared_memory, built.combine.shared_memory),
        "types": [each.binary.src.signature["tensors"]._asdict() for each in (built.attend, built.combine)],
        "wgmma": "wgmma" in code.get("ptx", ""),
    }
    if kernel.name.startswith("sm90"):
        found |= machine_code(code["cubin"], code["ptx"]) | {"barriers": barriers(code["ttgir"])}
    return found


def compile_all(arch):
    from attnhub import Spec
    from attnhub.kernels import launch
    from attnhub.kernels.attention import program, table
    from attnhub.kernels.attention.variant import Variant
    from attnhub.kernels.sparse import launcher as sparse

    target = launch.described(arch)
    found = {"scheduler": {"shared": program.start_scheduler(target).result().shared_memory}}
    found["prefix finder"] = {"shared": program.start_prefix_finder(target).result().shared_memory}
    for name, fields in (SPECS | (SM90_SPECS if arch == "sm90" else {})).items():
        spec = Spec(**fields)
        variant = Variant.of(spec, *operands(spec))
        for phase in ("prefill", "decode") if name in SPECS else (table.phase_of(spec, variant, target),):
            kernel = table.choose(phase, spec, variant, target).kernel
            built = table.build(kernel, spec, variant, target)
            found[f"{name} {phase}"] = describe(kernel, built)
    for name, fields in (SPARSE_SPECS | (SM90_SPARSE_SPECS if arch == "sm90" else {})).items():
        spec, kind = Spec(**fields), sparse.ListKind(counts=torch.int32, positions=name != "sparse")
        built = sparse.build(spec, Variant.of(spec, *operands(spec)), kind, target)
        found[name] = describe(built.kernel, built)
    return found


if __name__ == "__main__":
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("meta")
    with torch.autocast("cpu", torch.bfloat16):
        print(json.dumps(compile_all(sys.argv[1])))

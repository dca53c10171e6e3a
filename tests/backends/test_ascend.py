"""The `npu` and `flash_attn_npu` adapters against strict emulators. Nothing here runs on an Ascend NPU."""

import ast
import re
import sys

import pytest
import torch

import attnhub
from attnhub.conformance.cases.inputs import build
from attnhub.testing import Case, check
from tests.backends.emulators import torch_npu
from tests.backends.emulators.flash_attn_npu import FlashAttnNpu3, FlashAttnNpuV3

CPU = torch.device("cpu")
OPERATOR = "npu_fused_infer_attention_score"
PAGED, RAGGED = Case(page_size=128, return_lse=True), Case(kv="ragged", return_lse=True)
PADDED_DECODE = Case(kv="padded", call="decode", return_lse=True)
MLA = Case(call="decode", q_heads=128, kv_heads=1, head_dim=576, value_dim=512, storage="latent", page_size=128)
GENERATIONS = pytest.mark.parametrize("generation", [FlashAttnNpuV3, FlashAttnNpu3], ids=lambda cls: cls.MODULE)
BOTH = pytest.mark.parametrize("backend", ["npu", "flash_attn_npu"])


@GENERATIONS
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(1, 1), (4, 1), (16, 8)])
def test_both_adapters_agree_on_packed_queries_over_a_paged_cache(
    machine, generation, layout, causal, q_heads, kv_heads
):
    machine.with_flash_attn_npu(generation)
    lengths = {"q_lens": (1, 9, 33, 2, 1, 5, 17), "kv_lens": (1, 128, 129, 1024, 300, 5, 255)}
    case = PAGED.but(layout=layout, causal=causal, q_heads=q_heads, kv_heads=kv_heads, **lengths)
    check("npu", case)
    x = build(case, CPU)
    torch.testing.assert_close(x.attend("flash_attn_npu"), x.attend("npu"))


def test_lengths_are_running_totals_except_for_a_paged_cache(machine):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    for case in (RAGGED, PAGED):
        check("npu", case.but(q_lens=(3, 1, 2), kv_lens=(5, 7, 2), sliding_window=4, needles=True))
    assert [keywords["actual_seq_lengths"] for _, keywords in calls] == [[3, 4, 6]] * 2
    assert [keywords["actual_seq_lengths_kv"] for _, keywords in calls] == [[5, 12, 14], [5, 7, 2]]
    assert [(keywords["pre_tokens"], keywords["next_tokens"]) for _, keywords in calls] == [(3, 0)] * 2


@pytest.mark.parametrize(
    ("case", "sequences_a_call"),
    [
        (PAGED.but(q_lens=(0, 2, 0, 1, 0), kv_lens=(9, 9, 9, 9, 0), spare_rows=2), [2]),
        (PAGED.but(q_lens=(2, 3, 1, 1), kv_lens=(9, 0, 9, 9)), [1, 2]),
        (RAGGED.but(q_lens=(2, 0, 1, 0, 1), kv_lens=(9, 9, 9, 0, 9)), [1, 2]),
        (Case(call="decode", q_heads=1, kv_heads=1, head_dim=16, kv_lens=(1,) * 4097), [4096, 1]),
        (PAGED.but(kv_lens=(256,) * 5, q_lens=(1,) * 5, pool=5), [2, 2, 1]),
    ],
    ids=["no queries", "no keys", "packed keys with no query", "above 4,096 sequences", "pages used many times"],
)
def test_a_batch_that_the_operator_rejects_is_cut_into_as_few_calls_as_it_takes(machine, case, sequences_a_call):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    check("npu", case)
    assert [len(keywords["actual_seq_lengths"]) for _, keywords in calls] == sequences_a_call


@pytest.mark.parametrize("fields", [{"head_dim": 64}, {"sliding_window": 4, "needles": True}], ids=str)
def test_an_hnd_cache_gets_the_kernel_that_takes_every_head_size_and_window(machine, fields):
    machine.with_torch_npu()
    check("npu", Case(call="decode", layout="HND", **fields))


def test_a_decode_is_sent_with_no_mask_which_canns_decode_kernel_demands(machine):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    for case in (Case(call="decode"), Case(call="decode", q_lens=(2, 2)), Case(call="decode", sliding_window=2)):
        check("npu", case)
    assert [keywords["sparse_mode"] for _, keywords in calls] == [0, 3, 4]


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_a_decode_reads_a_padded_cache_where_it_lies(machine, layout):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    x = build(PADDED_DECODE, CPU)
    k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) if layout == "BNSD" else each for each in (x.k, x.v))
    got, wanted = (attnhub.decode(x.q, k, v, x.batch(), backend=name, **x.options) for name in ("npu", "reference"))
    torch.testing.assert_close(got, wanted, atol=2**-7, rtol=2**-7)
    ((args, keywords),) = calls
    assert (keywords["input_layout"], args[1].data_ptr(), args[2].data_ptr()) == (layout, k.data_ptr(), v.data_ptr())


@pytest.mark.parametrize(
    "fields",
    [{"starts": True}, {"sliding_window": 2}, {"kv_lens": (9, 0, 4)}, {"q_lens": (2, 2)}, {"storage": "joined"}],
    ids=str,
)
def test_what_the_padded_layouts_cannot_express_is_packed(machine, fields):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    check("npu", PADDED_DECODE.but(needles=True, **fields))
    assert {keywords["input_layout"] for _, keywords in calls} == {"TND"}


@pytest.mark.parametrize("fields", [{}, {"q_lens": (3, 3, 3), "layout": "HND"}], ids=str)
def test_absorbed_mla_copies_only_the_pages_in_use(machine, fields):
    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    check("npu", MLA.but(kv_lens=(300, 5, 128), needles=True, **fields))
    ((args, keywords),) = calls
    assert args[1].shape == (5, 128, 512) and keywords["key_rope"].shape == (5, 128, 64)


def test_an_ascend_950_gets_the_operator(machine):
    machine.with_torch_npu("ascend950")
    assert {attnhub.Plan(case.spec).backend for case in (PAGED, RAGGED, PADDED_DECODE, MLA)} == {"npu"}


@pytest.mark.parametrize("cann", ["8.3.RC1", "8.5.0", "10.0.0", ""])
def test_a_cann_from_before_the_packed_kernel_is_refused(machine, cann):
    machine.with_torch_npu(cann=cann)
    assert ("npu" in attnhub.available_backends()) == (cann != "8.3.RC1")


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fp8_formats_that_torch_npu_lacks_are_refused(machine, kv_dtype):
    machine.with_torch_npu()
    with pytest.raises(attnhub.Unsupported, match=r"torch: kv_dtype \w+fnuz is not supported"):
        attnhub.Plan(PAGED.but(kv_dtype=kv_dtype).spec)
    cache = torch.zeros(1, 16, 1, 16, dtype=kv_dtype)
    with pytest.raises(attnhub.Unsupported, match="fnuz is not supported"):
        attnhub.sparse(torch.zeros(1, 1, 16).half(), cache, cache, torch.zeros(1, 1).int(), backend="torch")


def test_a_sequence_may_be_longer_than_a_sliding_window_pool(machine):
    machine.with_torch_npu()
    check("npu", PAGED.but(q_lens=(3,), kv_lens=(5000,), sliding_window=100, pool=3))


@BOTH
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_paged_cache_is_passed_where_it_lies_or_refused(machine, backend, layout):
    module = machine.with_flash_attn_npu(FlashAttnNpu3)
    if backend == "npu":
        calls = machine.spy(sys.modules["torch_npu"], OPERATOR)
    else:
        calls = machine.spy(module, "flash_attn_with_kvcache")
    x = build(PAGED.but(layout=layout), CPU)
    x.attend(backend)
    assert [[cache.data_ptr() for cache in args[1:]] for args, _ in calls] == [[x.k.data_ptr(), x.v.data_ptr()]]
    with pytest.raises(attnhub.Unsupported, match="contiguous"):
        check(backend, PAGED.but(layout=layout, storage="halves"))


@BOTH
def test_slices_of_a_fused_projection_are_taken(machine, backend):
    machine.with_flash_attn_npu(FlashAttnNpu3)
    check(backend, RAGGED.but(storage="fused"))


@pytest.mark.parametrize(
    ("backend", "case", "reason"),
    [
        ("npu", PAGED.but(softcap=2.0), "softcap"),
        ("npu", PAGED.but(q_heads=512, kv_heads=8), "256 query heads"),
        ("npu", RAGGED.but(head_dim=192, value_dim=128, sliding_window=4), "window|value_dim"),
        ("npu", MLA.but(return_lse=True), "return_lse"),
        ("npu", MLA.but(kv_heads=2), "one KV head"),
        ("flash_attn_npu", PAGED.but(causal=False, window_size=(-1, 5)), "right of the query"),
    ],
    ids=str,
)
def test_what_a_library_gets_wrong_or_lacks_is_refused(machine, backend, case, reason):
    machine.with_flash_attn_npu(FlashAttnNpu3)
    with pytest.raises(attnhub.Unsupported, match=reason):
        check(backend, case)


@BOTH
def test_a_graph_plan_for_prefill_is_refused_since_a_replay_would_keep_the_captured_lengths(machine, backend):
    machine.with_flash_attn_npu(FlashAttnNpu3)
    spec = attnhub.Spec(q_heads=4, kv_heads=2, head_dim=128, dtype=torch.float16, page_size=128, backend=backend)
    with pytest.raises(attnhub.Unsupported, match=r"graph replay|at most 16 queries"):
        attnhub.Plan(spec, max_seqs=4, max_tokens=4, max_kv_len=256, cuda_graph=True)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"actual_seq_lengths": [0, 2, 3]}, "batch"),
        ({"actual_seq_lengths": [2, 1]}, "T must equal"),
        ({"atten_mask": None}, "mask"),
        ({"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).tril()}, "above the diagonal"),
        ({"block_table": torch.tensor([[0], [1]])}, "int32"),
        ({"key": torch.zeros(2, 16, 2, 16).half(), "value": torch.zeros(2, 16, 2, 16).half()}, "blockSize"),
        ({"num_heads": 1}, "num_heads"),
        ({"softmax_scale": 0.5}, "softmax_scale"),
        ({"pre_tokens": 0.5}, "pre_tokens"),
    ],
)
def test_the_emulator_rejects_what_the_operator_rejects(change, complaint):
    cache = torch.zeros(2, 16, 32).half()
    good = {
        "query": torch.zeros(3, 2, 16).half(),
        "key": cache,
        "value": cache,
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1),
        "actual_seq_lengths": [2, 3],
        "actual_seq_lengths_kv": [4, 4],
        "block_table": torch.tensor([[0], [1]], dtype=torch.int32),
    } | {"num_heads": 2, "input_layout": "TND", "sparse_mode": 3, "block_size": 16}
    operator = getattr(torch_npu.TorchNpu(), OPERATOR)
    assert operator(**good)[0].shape == (3, 2, 16)
    with pytest.raises(RuntimeError, match=complaint):
        operator(**good | change)


def test_the_emulated_schema_is_the_wheels(torch_npu_wheel):
    schemas = re.findall(
        rf"- func: ({OPERATOR}\(.*)", torch_npu_wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
    )
    assert {str(torch._C.parse_schema(schema)) for schema in schemas} == {str(torch._C.parse_schema(torch_npu.SCHEMA))}


@pytest.mark.parametrize(
    "case",
    [
        *(PAGED, PAGED.but(layout="HND", return_lse=False), RAGGED, RAGGED.but(head_dim=192, value_dim=128)),
        *(PADDED_DECODE, MLA),
    ],
    ids=str,
)
def test_the_wheels_own_shape_rules_take_our_calls_and_agree_with_the_emulator(machine, torch_npu_wheel, case):
    source = torch_npu_wheel("op_plugin/meta/_meta_registrations.py")
    end = source.index(f'@impl(m, "{OPERATOR}_v2")')
    functions = ast.parse(source[source.index("def get_query_and_attention_out_layout") : end])
    functions.body[-1].decorator_list = []  # Registering it would change torch for the whole process.
    vendor = {"torch": torch}
    exec(compile(functions, "torch_npu", "exec"), vendor)

    calls = machine.spy(machine.with_torch_npu(), OPERATOR)
    check("npu", case)
    ((args, keywords),) = calls
    inferred = vendor[f"{OPERATOR}_forward"](*(x.to("meta") for x in args), **keywords)
    emulated = getattr(torch_npu.TorchNpu(), OPERATOR)(*args, **keywords)
    assert [(x.shape, x.dtype) for x in emulated] == [(x.shape, x.dtype) for x in inferred]

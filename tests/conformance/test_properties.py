"""Seeded random cases over lengths, layouts and options."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from attnhub import testing
from attnhub.conformance.cases import suite
from attnhub.core.spec import DTYPES, FP8_DTYPES, KV_KINDS, LAYOUTS, MAX_TREE
from attnhub.dispatch import registry
from attnhub.testing import Case


def either(*values):
    return st.sampled_from(values)


def lengths(most):
    """Anything up to `most`, and often a tile's edge."""
    return st.integers(0, most) | either(*(n for n in (0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129) if n <= most))


@st.composite
def kernels(draw, backend="torch"):
    """The fields that decide what a GPU compiles, with the masks, scales and slopes that `backend` declares."""
    declared = registry.backends()[backend].rows[0].features

    def sometimes(feature):
        return feature in declared and draw(either(False, False, True))

    sequence_slopes = sometimes("sequence_slopes")
    kv, dtype, kv_heads = draw(either(*KV_KINDS, "paged")), draw(either(*DTYPES)), draw(st.integers(1, 3))
    head_dim, value_dim = draw(either((16, 16), (40, 40), (64, 64), (128, 128), (72, 24), (32, 80), (7, 7)))
    layout = draw(either(*LAYOUTS)) if kv == "paged" else "NHD"
    storages = ["plain", "halves", "sliced", "broadcast", "stepped", "shifted"]
    storages += [] if layout == "blocked" else ["joined", "latent"][: 1 + (value_dim <= head_dim)]
    window = st.tuples(st.integers(-1, 70), st.integers(-1, 70))
    mask = st.just({}) | st.fixed_dictionaries({"sliding_window": st.integers(1, 70)})
    flags = ("causal", "sinks", "return_lse", "batch_invariant", "strided_q", "starts")
    return Case(
        **{name: draw(st.booleans()) for name in flags},
        **draw(mask | st.fixed_dictionaries({"window_size": window})),
        attention_chunk=draw(either(None, None, None, 1, 16, 50)),
        key_ranges=sometimes("key_ranges"),
        ranges=draw(either("wild", "wild", "spans", "documents")),
        tree_mask=sometimes("tree_mask"),
        alibi=sequence_slopes or draw(either(False, False, True)),
        sequence_slopes=sequence_slopes,
        call=draw(either("prefill", "decode")),
        kv=kv,
        layout=layout,
        dtype=dtype,
        kv_dtype=draw(st.none() | st.none() | either(*FP8_DTYPES)),
        scales=draw(
            either("heads", "k_heads", "v_heads") if sometimes("head_scales") else either("none", "float", "tensor")
        ),
        kv_heads=kv_heads,
        q_heads=kv_heads * draw(either(1, 2, 3, 4, 7)),
        head_dim=head_dim,
        value_dim=value_dim,
        page_size=draw(either(1, 2, 5, 16, 48, 128)),
        storage=draw(either(*storages)),
        table=draw(either("dense", "csr")),
        scale=draw(either(None, 0.3, -0.2, 0.0)),
        softcap=draw(either(None, None, 2.0, 30.0)),
        softcap_fn=draw(either("tanh", "softsign")),
        num_splits=draw(either(None, None, 1, 2, 9)),
    )


@st.composite
def batches(draw, kernel, most_seqs, most_queries, most_keys):
    count = draw(st.integers(1, most_seqs))
    most_queries = min(most_queries, MAX_TREE) if kernel.tree_mask else most_queries

    def each(strategy):
        return tuple(draw(st.lists(strategy, min_size=count, max_size=count)))

    return kernel.but(
        q_lens=(draw(either(1, 1, 2, 5)),) * count if kernel.call == "decode" else each(lengths(most_queries)),
        kv_lens=each(lengths(most_keys)),
        **{name: draw(st.booleans()) for name in ("needles", "nan_query", "out", "exact")},
        logits=draw(either(0.5, 1.5, 3.0)),
        poison=draw(either("nan", "k", "v", "inf")),
        meta=draw(either("host", "device", "mixed")),
        spare_rows=draw(either(0, 0, 3)),
        seed=draw(st.integers(0, 2**31)),
    )


def cases(*limits, backend="torch"):
    return kernels(backend).flatmap(lambda kernel: batches(kernel, *limits))


def examples(count, shrink=True):
    phases = [Phase.generate, Phase.shrink][: 1 + shrink]
    return settings(max_examples=count, deadline=None, database=None, phases=phases, suppress_health_check=HealthCheck)


@seed(0)
@examples(400)
@given(cases(6, 140, 400))
def test_torch(case):
    testing.check("torch", case, "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
@seed(1)
@examples(100, shrink=False)
@given(cases(3, 70, 140, backend="triton"))
def test_triton_interpreted(case):
    testing.check("triton", case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("stream", range(12))
def test_triton_and_torch_on_a_gpu(stream):
    """A few kernels in each of several tests, so that they compile side by side; and many batches for each kernel."""

    @seed(stream)
    @examples(4, shrink=False)
    @given(kernels("triton").flatmap(lambda kernel: st.lists(batches(kernel, 9, 700, 5000), min_size=4, max_size=4)))
    def check(found):
        for case in found:
            testing.check("triton", case, "cuda")
            testing.check("torch", case, "cuda")

    check()


@seed(2)
@examples(100)
@given(cases(6, 140, 400))
def test_a_case_is_one_word_that_reads_back(case):
    assert suite.parse(str(case)) == case
    assert set(str(case)) <= set("abcdefghijklmnopqrstuvwxyzDFHN0123456789_=,+-.")

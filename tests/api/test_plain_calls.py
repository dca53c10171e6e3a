"""`prefill` and `decode`: the plans that they keep for a batch, lend to the next one, and leave out of graphs."""

import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnhub
from attnhub import InvalidInput, Unsupported
from attnhub.backends.torch import TorchBackend
from attnhub.core import hardware
from attnhub.core.bounded import Bounded
from tests.api.paged import Pool


def prefill(pool, work, batch, **options):
    return attnhub.prefill(work.q, pool.k, pool.v, batch, **options)


def test_a_batch_is_planned_once_and_the_next_one_inherits_its_backend(spy):
    pool = Pool("cpu")
    for step in range(1, 5):
        work = pool.work([step, 1], [20 * step, 9])
        batch = work.batch()
        for _ in range(3):
            pool.check(prefill(pool, work, batch), work)
        del batch
        assert (len(spy.made), len(spy.planned)) == (1, step)


def test_batches_in_flight_keep_their_own_plans(device):
    pool = Pool(device)
    works = [pool.work([3, 1], [20 + 30 * i, 9 + i]) for i in range(3)]
    batches = [work.batch() for work in works]
    for i in (0, 1, 0, 2, 1, 0):
        pool.check(prefill(pool, works[i], batches[i]), works[i])
        prefill(pool, works[2], works[2].batch())


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.1}, {"causal": False}, {"sliding_window": 5}, {"window_size": [3, 0]}, {"return_lse": True}],
    ids=str,
)
def test_each_option_gets_its_own_plan(options):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    for given in ({}, options, {}):
        pool.check(prefill(pool, work, batch, **given), work, **given)


def test_scales_may_change_from_layer_to_layer():
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    for scale in (0.5, 2.0, 3, torch.tensor(0.25), torch.tensor([1.5]), np.float32(0.75)):
        result = prefill(pool, work, batch, k_scale=scale, v_scale=scale)
        pool.check(result, work, extras={"k_scale": float(scale), "v_scale": float(scale)})


@pytest.mark.parametrize("options", [{"sliding_window": 4.0}, {"sliding_window": [4]}, {"scale": torch.tensor(1.0)}])
def test_a_bad_option_is_named_even_after_an_equal_good_one(options):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    prefill(pool, work, work.batch(), sliding_window=4)
    with pytest.raises(InvalidInput, match=next(iter(options))):
        prefill(pool, work, work.batch(), **options)


def test_a_refused_call_leaves_its_batch_usable():
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    with pytest.raises(InvalidInput, match="q: got 2 rows"):
        prefill(pool, work._replace(q=work.q[:2]), batch)
    with pytest.raises(InvalidInput, match="page_table"):
        attnhub.prefill(work.q, pool.k[:1], pool.v[:1], batch)
    with pytest.raises(InvalidInput, match="use prefill"):
        attnhub.decode(work.q, pool.k, pool.v, batch)
    with pytest.raises(InvalidInput, match="no query lengths"):
        prefill(pool, work, work.batch(implied=True))
    with pytest.raises(InvalidInput, match="batch: got list"):
        prefill(pool, work, [20, 9])
    pool.check(prefill(pool, work, batch), work)


@pytest.mark.parametrize("implied", [False, True])
@pytest.mark.parametrize("draft", [None, 1, 3])
def test_decode_takes_draft_tokens_spare_rows_and_any_out(implied, draft):
    pool, n = Pool("cpu"), draft or 1
    work = pool.work([n, n], [20, 9], rows=3 * n, draft=draft)
    batch, strided = work.batch(implied=implied), work.q.transpose(0, -2).contiguous().transpose(0, -2)
    for q in (work.q, strided):
        alias = q.clone()
        for given, out in ((q, None), (q, torch.empty_like(work.q)), (q, torch.empty_like(strided)), (alias, alias)):
            result = attnhub.decode(given, pool.k, pool.v, batch, out=out, return_lse=True)
            assert out is None or result[0] is out
            pool.check(result, work, return_lse=True)


def test_the_environment_names_the_backend_of_each_new_batch(spy, monkeypatch):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    for name, planned in (("", 1), ("torch", 1), ("spy", 2)):
        monkeypatch.setenv("ATTNHUB_BACKEND", name)
        prefill(pool, work, work.batch())
        assert len(spy.planned) == planned
    prefill(pool, work, work.batch(), backend="torch")
    assert len(spy.planned) == 2
    monkeypatch.setenv("ATTNHUB_BACKEND", "tirton")
    with pytest.raises(InvalidInput, match="ATTNHUB_BACKEND"):
        prefill(pool, work, work.batch())


def test_threads_and_streams_never_share_a_backend_instance(spy, monkeypatch):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch, together = work.batch(), threading.Barrier(3)

    def call(_):
        together.wait(30)
        pool.check(prefill(pool, work, batch), work)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(call, range(3)))
    assert len(spy.made) == 3
    batch = work.batch()
    monkeypatch.setattr(hardware, "current_stream", lambda device: 5)
    prefill(pool, work, batch)
    assert len(spy.made) == 4


def test_a_capture_reuses_the_eager_plan_which_is_then_never_lent_again(spy, as_if_capturing):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    prefill(pool, work, batch)
    with as_if_capturing:
        for _ in range(2):
            pool.check(prefill(pool, work, batch), work)
    assert len(spy.planned) == 1
    del batch
    prefill(pool, work, work.batch())
    assert len(spy.made) == 2


def test_planning_that_was_only_recorded_never_serves_an_eager_call(spy, as_if_capturing):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    with as_if_capturing:
        prefill(pool, work, batch)
    prefill(pool, work, batch)
    assert len(spy.planned) == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_used_batch_can_be_copied_and_pickled(duplicate):
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    prefill(pool, work, batch)
    pool.check(prefill(pool, work, duplicate(batch)), work)


@pytest.mark.parametrize(
    "kv_lens", [[1, 2.0], [1, "2"], [1, [2]], [1, None], [1, 2**70], [1, -1], [True, True]], ids=str
)
def test_lists_of_lengths_hold_only_lengths(kv_lens):
    with pytest.raises(InvalidInput, match="kv_lens"):
        attnhub.Batch.padded(kv_lens=kv_lens)


def test_backward_says_why_it_cannot():
    pool = Pool("cpu")
    work = pool.work([3, 1], [20, 9])
    batch = work.batch()
    assert not prefill(pool, work, batch).requires_grad
    work.q.requires_grad_()
    for out in (None, torch.empty_like(work.q)):
        result = prefill(pool, work, batch, out=out)
        pool.check(result, work)
        with pytest.raises(Unsupported, match="inference only"):
            result.sum().backward()


def test_a_spec_for_every_layer_builds_each_backend_once(spy):
    pool = Pool("cpu")
    work = pool.work([1], [3])
    for _ in range(3):
        batch = work.batch()
        for layer in range(70):
            prefill(pool, work, batch, scale=1 / (layer + 1))
        del batch
    assert len(spy.made) == 70


def test_passing_specs_do_not_evict_one_in_steady_use(spy, monkeypatch):
    monkeypatch.setattr("attnhub.api.pool._idle", Bounded(4))
    pool = Pool("cpu")
    work = pool.work([1], [3])
    for step in range(12):
        prefill(pool, work, work.batch())
        prefill(pool, work, work.batch(), scale=1 / (step + 1))
    assert len(spy.made) == 1 + 12 and len(attnhub.api.pool._idle) == 4


def test_an_idle_plan_keeps_nothing_of_its_batch(monkeypatch):
    steps, update = [], TorchBackend.update
    monkeypatch.setattr(TorchBackend, "update", lambda self, x: (steps.append(weakref.ref(x)), update(self, x)))
    pool = Pool("cpu")
    work = pool.work([1, 1], [30, 9])
    for _ in range(2):
        pool.check(prefill(pool, work, work.batch()), work)
    assert [step() for step in steps] == [None, None]

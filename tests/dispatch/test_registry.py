"""Adding a backend from outside, and what `import attnhub` leaves alone."""

import json
import subprocess
import sys

import pytest
import torch

import attnhub
from attnhub.backends.reference import ReferenceBackend

SPEC = attnhub.Spec(q_heads=2, kv_heads=1, head_dim=8, dtype=torch.float32, kv="ragged")
PLUGIN = """
import attnhub
from attnhub.backends.reference import ReferenceBackend

class Mine(ReferenceBackend):
    name, rank = "mine", 500
"""


def backend(**attributes):
    return type("Mine", (ReferenceBackend,), {"name": "mine", "rank": 500} | attributes)


def test_a_registered_backend_takes_its_rank_at_once(machine):
    assert attnhub.Plan(SPEC, "cpu").backend == "torch"
    cls = backend()
    assert attnhub.register_backend(attnhub.register_backend(cls)) is cls
    assert attnhub.available_backends("cpu")[0] == attnhub.Plan(SPEC, "cpu").backend == "mine"


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (object, "cls: got <class 'object'>"),
        ("mine", "cls: got 'mine'"),
        (type("Nameless", (attnhub.Backend,), {}), "cls.name: got None"),
        (backend(name="torch"), "cls.name: got 'torch', expected a name that is free"),
        (backend(rows=ReferenceBackend.rows[0]), "cls.rows: got Support"),
        (backend(rows=({"kv": "paged"},)), "cls.rows: got "),
        (backend(rank="high"), "cls.rank: got 'high'"),
    ],
)
def test_what_is_no_backend_is_refused_and_nothing_changes(machine, cls, message):
    before = attnhub.available_backends("cpu")
    with pytest.raises(attnhub.InvalidInput, match=message):
        attnhub.register_backend(cls)
    assert attnhub.available_backends("cpu") == before


@pytest.mark.parametrize("error", [OSError("no driver"), SystemExit("no driver")], ids=repr)
def test_a_probe_that_raises_is_run_once_and_gives_the_reason(machine, error):
    probes = []

    def probe():
        probes.append(error)
        raise error

    attnhub.register_backend(backend(probe=probe, install="get the driver"))
    assert "mine" not in attnhub.available_backends("cpu")
    assert f"mine: {type(error).__name__}: no driver (remedy: get the driver)" in str(attnhub.explain(SPEC, "cpu"))
    assert len(probes) == 1


@pytest.mark.parametrize("ending", ["", "attnhub.register_backend(Mine)"], ids=["plain", "also registers itself"])
def test_an_entry_point_adds_a_backend(machine, ending):
    machine.install("my-plugin", "1.0", "my_plugin", PLUGIN + ending, "mine = my_plugin:Mine")
    assert attnhub.Plan(SPEC, "cpu").backend == "mine"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_library_that_is_missing", "ModuleNotFoundError: No module named 'a_library_that_is_missing'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("def broken(:", "SyntaxError"),
        ("", "AttributeError"),
        ("Mine = 5", "a subclass of attnhub.Backend"),
        (PLUGIN.replace('"mine"', '"torch"'), "a name that is free"),
    ],
    ids=["import", "exit", "syntax", "no such class", "no backend", "name taken"],
)
def test_a_broken_entry_point_is_reported_and_disturbs_nothing(machine, source, cause):
    before = attnhub.available_backends("cpu")
    machine.install("bad-plugin", "1.0", "bad_plugin", source, "bad = bad_plugin:Mine")
    machine.install("my-plugin", "1.0", "my_plugin", PLUGIN, "mine = my_plugin:Mine")
    assert attnhub.available_backends("cpu") == ["mine", *before]
    assert cause in next(each.reason for each in attnhub.explain(SPEC, "cpu").candidates if each.name == "bad")
    with pytest.raises(attnhub.Unsupported, match="bad_plugin:Mine failed"):
        attnhub.Plan(attnhub.Spec(**vars(SPEC) | {"backend": "bad"}), "cpu")


COLD_START = """
import json, sys
import torch

class Watch:  # It sees the attempt, so the result is the same whether or not a library is installed.
    def find_spec(self, name, path, target=None):
        if sys._getframe(1).f_back.f_code.co_name != "find_spec":
            tried.add(name.partition(".")[0])

tried = set()
sys.meta_path.insert(0, Watch())
import attnhub
stages = {"import": sorted(tried), "device": torch.cuda.is_initialized()}
q = torch.ones(2, 1, 8)
attnhub.prefill(q, q, q, attnhub.Batch.ragged(q_lens=[2]))
print(json.dumps(stages | {"call": sorted(tried)}))
"""


def test_neither_import_nor_a_call_on_the_cpu_loads_triton_or_a_vendor_library():
    run = subprocess.run([sys.executable, "-c", COLD_START], capture_output=True, text=True, check=True)
    seen = json.loads(run.stdout)
    heavy = ("triton", "cudnn", "flash", "fa3", "xformers", "mslk", "aiter", "torch_npu", "transformers", "matplotlib")
    assert "attnhub" in seen["import"]
    assert [name for name in seen["call"] if name.startswith(heavy)] == []
    assert not {"typer", "rich"} & set(seen["import"])
    assert not seen["device"]

"""Settings for every test. Without a GPU, Triton's kernels run under its interpreter."""

import json
import os
import tempfile
import zipfile
from dataclasses import replace

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Here and in child processes: threads that wait for each other on busy cores are many times slower than one.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# Tests neither read nor change the user's own verdicts, timings and settings.
_home = tempfile.TemporaryDirectory(prefix="attnhub-tests-")
os.environ["ATTNHUB_HOME"] = _home.name
for _setting in ("ATTNHUB_BACKEND", "ATTNHUB_CHECK"):
    os.environ.pop(_setting, None)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    """The GPU if there is one, so that the same tests cover each machine's default backend."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def triton_device():
    """Where the `triton` backend runs here: the GPU, or the CPU under the interpreter."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty `ATTNHUB_HOME`, as a new process sees it."""
    from attnhub.dispatch import trust, verdicts

    monkeypatch.setenv("ATTNHUB_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ATTNHUB_FIRST_USE", raising=False)
    monkeypatch.setattr(trust, "_warned", set())
    verdicts.reload()
    yield tmp_path / "home"
    verdicts.reload()


@pytest.fixture
def register(home):
    """Registers backends for one test, and returns their names."""
    from attnhub.dispatch import registry

    names = []

    def add(*backends):
        names.extend(registry.register_backend(cls).name for cls in backends)
        return [cls.name for cls in backends]

    yield add
    for name in names:
        registry.unregister(name)


@pytest.fixture
def config(tmp_path):
    """Write a config.json, which is Llama 3 8B's but for the given keys; `...` leaves a key out."""

    def write(**changes):
        llama = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
        values = llama | {"num_hidden_layers": 32, "torch_dtype": "bfloat16"} | changes
        path = tmp_path / "config.json"
        path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}, indent=2))
        return path

    return write


@pytest.fixture
def machine(tmp_path):
    """A simulated machine, whose hardware and installed packages the test chooses."""
    from tests.machine import simulate

    yield from simulate(tmp_path)


@pytest.fixture
def torch_npu_wheel():
    """torch-npu's real wheel, read as an archive. Installed without CANN, it would break `import torch`."""
    if not (path := os.environ.get("TORCH_NPU_WHEEL")):
        pytest.skip("set TORCH_NPU_WHEEL to the file from `pip download --no-deps torch-npu`")
    with zipfile.ZipFile(path) as archive:
        yield lambda name: archive.read(f"torch_npu/{name}").decode()


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    """Spares Triton 3.6's interpreter work that changes no result.

    It patches the whole language again at each nested call, builds a table of dtypes at each operation, and computes
    overflow checks that it drops unless `debug` is set.
    """
    if HAS_GPU:
        yield
        return
    from triton.runtime import interpreter

    tl, patch, patched = interpreter.tl, interpreter._patch_lang, set()

    def once(fn):
        if tl.core.is_builtin(tl.load):  # A new launch.
            patched.clear()
        if fn.__module__ in patched:
            return None
        patched.add(fn.__module__)
        return patch(fn)

    look_up, dtypes, builder = interpreter._get_np_dtype, {}, interpreter.interpreter_builder

    def remembered(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(interpreter, "_patch_lang", once)
        changes.setattr(interpreter, "_get_np_dtype", remembered)
        changes.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
        yield

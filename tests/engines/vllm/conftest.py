import importlib.util

import pytest

from tests.engines.vllm import processes


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """vLLM in the tests' own process, on their platform for a CPU. Import nothing of it before."""
    if processes.GPU or not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM and no GPU; see scripts/test-vllm")
    folder = tmp_path_factory.mktemp("platform")
    with pytest.MonkeyPatch.context() as changes:
        for name, value in processes.environment(folder).items():
            changes.setenv(name, value)
        changes.syspath_prepend(folder)
        yield importlib.import_module("vllm")

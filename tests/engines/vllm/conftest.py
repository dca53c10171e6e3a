import importlib.util

import pytest

from tests.engines.vllm import processes
from tests.engines.vllm.steps import PAGE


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


@pytest.fixture(scope="session")
def model_folder(vllm, tmp_path_factory):
    from tests.engines.vllm import models
    from tests.engines.vllm.engine import import_architectures

    folder = tmp_path_factory.mktemp("model")
    models.save(models.build("llama"), folder)
    import_architectures("LlamaForCausalLM")
    return str(folder)


@pytest.fixture
def config(vllm, model_folder):
    """The current config of an engine that has been asked for attnhub."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention import selector

    arguments = {"dtype": "float32", "block_size": PAGE, "attention_backend": "CUSTOM", "enforce_eager": True}
    config = vllm.EngineArgs(model=model_folder, **arguments).create_engine_config()
    selector._cached_get_attn_backend.cache_clear()
    with set_current_vllm_config(config):
        yield config

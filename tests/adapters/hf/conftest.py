import pytest

from tests.adapters.hf import tiny


@pytest.fixture(scope="session")
def transformers():
    return tiny.import_transformers()


@pytest.fixture(scope="session")
def classifier(transformers, tmp_path_factory):
    """The folder of a tiny Llama with one output."""
    return tiny.save(tmp_path_factory.mktemp("classifier"), tiny.llama("SequenceClassification"))


@pytest.fixture(scope="session")
def policy(transformers, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("policy"), tiny.llama("CausalLM"))


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # other tests run beside these

import pytest
from support.data_driver import DataDriver
from support.tiny_models import tiny_model


@pytest.fixture
def driver(tmp_path_factory):
    with DataDriver(tmp_path_factory.mktemp("driver")) as running:
        yield running


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return tiny_model("qwen3_vl", tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def model_with_bos(tmp_path_factory):
    return tiny_model("llama3", tmp_path_factory.mktemp("text"))

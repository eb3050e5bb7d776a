import pytest
from support.data_driver import DataDriver


@pytest.fixture
def driver(tmp_path_factory):
    with DataDriver(tmp_path_factory.mktemp("driver")) as running:
        yield running


@pytest.fixture(scope="session")
def vision_model(tiny):
    return tiny("qwen3_vl")


@pytest.fixture(scope="session")
def model_with_bos(tiny):
    return tiny("llama3")

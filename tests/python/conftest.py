import os

import pytest
from support.paths import COHORT
from support.reward_servers import python_environment


@pytest.fixture
def script_folder(tmp_path, monkeypatch):
    """The working folder of a script that finds the package and the program, and sees no GPU."""
    path = os.pathsep.join([str(COHORT.parent), os.environ["PATH"]])
    for name, value in python_environment(PATH=path, CUDA_VISIBLE_DEVICES="").items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return tmp_path

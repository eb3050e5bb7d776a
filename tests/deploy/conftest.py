import os
import shutil
import sys

import pytest
from support.hosts import Hosts
from support.paths import COHORT
from support.programs import SEARCH_PATH
from support.reward_servers import python_environment
from support.training import write_job


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as made:
        yield made


@pytest.fixture
def image(tmp_path):
    """An environment with the programs of the Docker image on its path."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "cohort").symlink_to(COHORT)
    server = folder / "cohort-reward-server"
    server.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m cohort.reward_server "$@"\n')
    server.chmod(0o755)
    return python_environment(PATH=f"{folder}{os.pathsep}{SEARCH_PATH}")


@pytest.fixture
def job_in_data(tmp_path, tiny):
    """job_in_data(**settings) writes a job, and its model, into the folder `data`."""

    def write(**settings):
        shutil.copytree(tiny(), tmp_path / "data/model")
        return write_job(tmp_path / "data", "model", **settings)

    return write

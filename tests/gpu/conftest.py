"""These tests run on this machine's GPUs, and without any on simulated ones."""

import itertools
import os

import pytest
import torch
from support.sim_gpu import Gpus, SimGpus

AMPERE, HOPPER = "86:23.6", "90:79"


def first_visible(count):
    every = ",".join(map(str, range(torch.cuda.device_count())))
    return ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")[:count])


@pytest.fixture
def gpus(tmp_path):
    """gpus(count, hopper) asks for simulated cards. Real ones are taken as they are."""
    folders = (tmp_path / f"gpus-{number}" for number in itertools.count())

    def take(count=1, hopper=False, **variables):
        if real := torch.cuda.device_count():
            variables.setdefault("CUDA_VISIBLE_DEVICES", first_visible(count))
            return Gpus(next(folders), min(real, count), **variables)
        return SimGpus(next(folders), *[HOPPER if hopper else AMPERE] * count, **variables)

    return take

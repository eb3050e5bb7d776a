"""These tests need one GPU, and use more if there are more.

With COHORT_REHEARSE=1 they run on the CPU over Gloo, which tests only the tests themselves.
"""

import dataclasses
import functools
import os

import pytest
import torch
from support.tiny_models import tiny_model


@dataclasses.dataclass
class Cards:
    count: int  # 0 in a rehearsal.

    @property
    def device(self):
        return "cuda" if self.count else "cpu"

    def place(self, learners, workers):
        """The flags for a process for each, which share GPUs if there are too few."""
        if not self.count:
            return ["--learners", learners, "--workers", workers]
        gpus = [str(index % self.count) for index in range(learners + workers)]
        lists = ",".join(gpus[:learners]), ",".join(gpus[learners:])
        return ["--learner-gpus", lists[0], "--rollout-gpus", lists[1]]

    def one_process(self):
        return ["--learners", 1, "--workers", 0]


@pytest.fixture(scope="session", autouse=True)
def cards():
    if os.environ.get("COHORT_REHEARSE"):
        return Cards(0)
    if torch.cuda.device_count() == 0:
        pytest.skip("there is no GPU")
    return Cards(torch.cuda.device_count())


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """deep(family) has the head size of real models, and enough layers for rounding to add up."""

    @functools.cache
    def make(family="qwen3"):
        shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
        shape["head_dim"] = 256 if family == "gemma2" else 128
        if family == "gemma2":
            shape |= {"query_pre_attn_scalar": 256, "sliding_window": 48}
            shape |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
            shape["tie_word_embeddings"] = False  # Tied, a random model repeats its last token.
        return tiny_model(family, tmp_path_factory.mktemp(family), **shape)

    return make

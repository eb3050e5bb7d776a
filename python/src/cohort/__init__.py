"""The job client of Cohort, a GRPO trainer. cohort.reward_server serves reward functions."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Client", "CohortError", "Job", "JobError"]

if TYPE_CHECKING:
    from cohort.client import Client, CohortError, Job, JobError
else:
    # The processes that run a reward import this package too, and have no use for gRPC.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'cohort' has no attribute {name!r}")
        return getattr(importlib.import_module("cohort.client"), name)

"""The learners that every test of the interface runs on."""

import pytest
from hosted_learner import HostedXlaLearner

from jaxboost.learner.cpu.learner import CpuLearner

LEARNERS = {"cpu": lambda bins, spec, weight=None: CpuLearner(bins, weight, spec, n_threads=1), "xla": HostedXlaLearner}


@pytest.fixture(params=LEARNERS, scope="session")
def make_learner(request):
    """``make_learner(bins, spec, weight=None)`` builds a `Learner`."""
    return LEARNERS[request.param]

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Compiling is most of the tests' time. `.ci/run` sets XLA_FLAGS to nothing for its second Python.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# The first example pays for compiling, so no deadline can hold.
settings.register_profile(
    "jaxboost", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("jaxboost")


@pytest.fixture(scope="session")
def table():
    """``table("adult")`` reads that public data set as a pandas frame, or skips the test if the file is absent."""

    def read(name):
        path = DATA / f"{name}.parquet"
        if not path.exists():
            pytest.skip(f"{path} is not there")
        return pytest.importorskip("pandas").read_parquet(path)

    return read

import os

import pytest
from hypothesis import HealthCheck, settings

import tensorconv as tc

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_addoption(parser):
    parser.addoption("--core", choices=["compiled", "pure"], help="the core that must be in use")
    parser.addoption("--peers", action="store_true", help="run the tests that need other libraries")


def pytest_report_header():
    return f"tensorconv: {tc.CORE} core ({tc.CORE_REASON}), from {os.path.dirname(tc.__file__)}"


def pytest_sessionstart(session):
    if session.config.getoption("core") not in (None, tc.CORE):
        raise pytest.UsageError(f"running on the {tc.CORE} core: {tc.CORE_REASON}")


def pytest_ignore_collect(collection_path, config):
    needs_peers = collection_path.name in ("peers", "older_peers")
    return True if needs_peers and not config.getoption("peers") else None

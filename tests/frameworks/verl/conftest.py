import functools

import pytest

from tests.frameworks.verl import inputs, isolation


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    if reason := isolation.why_not_isolated():
        pytest.exit(f"Refusing to start: {reason}. Use ci/frameworks-verl.", returncode=2)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return the folder of a tiny model, by its Hugging Face type."""
    return functools.cache(lambda kind: inputs.write_model(kind, tmp_path_factory.mktemp(kind)))

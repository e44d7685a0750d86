"""These tests need the real wheel's environment, so only ci/contract collects them."""

import contextlib
import os

import pytest

from tests.contract.sides import Side

collect_ignore_glob = ["recording"] if "CONTRACT_VERSION" in os.environ else ["*"]


@pytest.fixture(scope="session")
def wheel():
    with contextlib.closing(Side("wheel")) as side:
        yield side


@pytest.fixture(scope="session")
def emulator():
    with contextlib.closing(Side("emulator")) as side:
        yield side

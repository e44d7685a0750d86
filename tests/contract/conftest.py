"""These tests need the real wheel's environment, so only ci/contract collects them."""

import contextlib
import os

import pytest

from tests.contract.sides import Side

if "CONTRACT_VERSION" not in os.environ:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def wheel():
    with contextlib.closing(Side("wheel")) as side:
        yield side


@pytest.fixture(scope="session")
def emulator():
    with contextlib.closing(Side("emulator")) as side:
        yield side

"""A pytest plugin that leaves a parity file once the calls wanted from it have been recorded.

The rest of such a file trains whole models, which takes long and shows no new kind of call.
"""

import json
import os
import pickle
from pathlib import Path

import pytest

_started = set()


def pytest_runtest_setup(item):
    if item.path.parent.name != "parity" or (item.path, item.originalname) in _started:
        return
    wanted = json.loads(os.environ["CONTRACT_WANTED"])[str(item.path)]
    calls = [pickle.loads(p.read_bytes()) for p in Path(os.environ["CONTRACT_CALLS"]).iterdir()]
    seen = [[call["caller"], call["op"].partition(".")[0]] for call in calls]
    if all(call in seen for call in wanted):
        pytest.skip("its calls are recorded")
    _started.add((item.path, item.originalname))

"""A test marked `emulated` runs in fresh processes that have the emulator and no patch."""

import pytest

from tests.support.ranks import has_npu, on_npu


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated(world): run on that many ranks in an hccl group")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("emulated")
    if mark is None:
        return None
    if has_npu():
        pytest.skip("this host's ranks load the real torch_npu")
    function = pyfuncitem.obj
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    world = mark.kwargs.get("world")
    arguments = [pyfuncitem.funcargs[name] for name in names]
    on_npu(function, *arguments, disable=["all"], world=world or 1, init=bool(world))
    return True

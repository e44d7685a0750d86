"""With this folder on PYTHONPATH, every process logs the fused operators that it launches."""

import os
import pickle
import sys
from pathlib import Path

_seen = set()


def _described(value, exact):
    """Tensors become dicts. Without `exact`, only what makes a call one of another kind."""
    if isinstance(value, list | tuple):
        items = [_described(item, exact) for item in value]
        return items if exact else sorted(set(map(repr, items)))
    if not isinstance(value, sys.modules["torch"].Tensor):
        return value if exact or not isinstance(value, int | float) or 0 <= value < 9 else "number"
    kind = {"dtype": value.dtype, "device": value.device.type, "dimensions": value.dim()}
    if not exact:
        return kind
    values = value.tolist() if value.is_cpu else None
    return {**kind, "shape": list(value.shape), "stride": value.stride(), "values": values}


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("npu_adapter.ops."):
        frame = frame.f_back
    return frame and frame.f_globals["__name__"]


def _record(event, details):
    if event != "npu_adapter.emulator.launch" or details[0].namespace != "npu":
        return
    op, args, kwargs, results = details
    kind = repr((op, _caller(), [_described(v, False) for v in (*args, *kwargs.values())]))
    if kind not in _seen:
        _seen.add(kind)
        call = {"op": op.__name__, "caller": _caller(), "kind": kind}
        call["args"] = _described(args, True)
        call["kwargs"] = {name: _described(value, True) for name, value in kwargs.items()}
        call["results"] = _described(results, True)
        path = Path(os.environ["CONTRACT_CALLS"], f"{os.getpid()}-{len(_seen)}.pickle")
        path.write_bytes(pickle.dumps(call))


sys.addaudithook(_record)

"""How ``record`` reaches the processes of a job. It imports neither numpy nor torch."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, NamedTuple

from npu_adapter.settings import RECORD


class Request(NamedTuple):
    out: str
    against: str | None = None
    steps: int = 3

    def as_variables(self) -> dict[str, str]:
        return {RECORD: json.dumps(self)}


class _Watcher:
    """Finds no module. It only notices the import that precedes every Megatron model."""

    recorder: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "megatron.core.transformer.module" and self.recorder is None:
            from npu_adapter.comparing.recorder import Recorder

            self.recorder = Recorder(Request(*json.loads(os.environ[RECORD])))


def when_megatron_is_imported() -> None:
    watcher = _Watcher()
    sys.meta_path.insert(0, watcher)
    if "megatron.core.transformer.module" in sys.modules:
        watcher.find_spec("megatron.core.transformer.module")

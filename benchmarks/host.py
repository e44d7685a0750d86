"""What a layer costs the host: the adapter's own Python calls, and a decode step's launches.

These are counts on the emulator, with the default patches and the kernel guard. A layer's count is
that of a model with two layers, less that of a model with one.
"""

import contextlib
import inspect
import io
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tests.support import generation
from tests.support.ranks import ROOT, has_npu, on_npu

_OURS = (f"{ROOT}/npu_adapter/", f"{ROOT}/patches/")
_EMULATOR, _TRAINER = f"{ROOT}/npu_adapter/emulator/", f"{ROOT}/npu_adapter/acceptance/"
#: Qwen3's layer, with the fusions that Megatron's command line turns on.
_LAYER = {
    "qk_layernorm": True,
    "gradient_accumulation_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
}
_ROUTED = {
    "moe_router_topk": 8,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 1e-3,
}
#: The most calls, by the number of local experts.
MOST_CALLS = {0: 230, 16: 400, 64: 500}
MOST_DECODE_LAUNCHES = 21


def count_calls(work: Callable[[], Any]) -> Counter[str]:
    """By function. Each resumption of a generator counts. What the emulator calls does not."""
    calls: Counter[str] = Counter()

    def note(frame: FrameType, event: str, _: Any) -> None:
        path = frame.f_code.co_filename
        is_counted = path.startswith(_OURS) or path == inspect.__file__
        if event != "call" or not is_counted or path.startswith(_TRAINER):
            return
        above: FrameType | None = frame
        while above and not above.f_code.co_filename.startswith(_EMULATOR):
            above = above.f_back
        if above is None:
            calls["inspect" if path == inspect.__file__ else f"{path}:{frame.f_code.co_name}"] += 1

    # Otherwise backward runs in a thread of its own, which the profiler does not see.
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            work()
        finally:
            sys.setprofile(None)
    return calls


def calls_of_a_layer(experts: int) -> Counter[str]:
    """Forward and backward, once the guard has met each kind of input."""
    from megatron.core import parallel_state

    from npu_adapter.acceptance.job import Job, Trainer

    class WithoutMask(Trainer):
        def model_inputs(self, rows: torch.Tensor) -> dict[str, Any]:
            return {**super().model_inputs(rows), "attention_mask": None}

    routed = {**_ROUTED, "num_moe_experts": experts} if experts else {}
    found = []
    for layers in (2, 1):
        config = {**_LAYER, **routed, "num_layers": layers}
        trainer = WithoutMask(Job(spec="te", dtype=torch.bfloat16, sequence=64, config=config))
        trainer.train_step()
        trainer.passes()
        found.append(count_calls(trainer.passes))
        parallel_state.destroy_model_parallel()
    return found[0] - found[1]


def decode_launches(layers: int) -> Counter[str]:
    """Within the layers, in the last step of the dynamic engine."""
    from npu_adapter import emulator

    job = generation.gpt(torch.bfloat16, num_layers=layers, qk_layernorm=True)
    case = generation.Case(job)
    engine = generation.start_engine(case)
    block = engine.controller.inference_wrapped_model.model.module.decoder
    steps = []
    block.layers[0].register_forward_pre_hook(lambda *_: emulator.reset_usage())
    block.layers[-1].register_forward_hook(lambda *_: steps.append(emulator.usage().launches))
    generation.ask(engine, case)
    return steps[-1]


def measure() -> list[tuple[str, float, float]]:
    """Each measure, its value, and the most that it may be."""
    rows, of_inspect = [], 0
    for experts, most in MOST_CALLS.items():
        calls = calls_of_a_layer(experts)
        of_inspect += calls.pop("inspect", 0)
        kind = f"a layer with {experts} local experts" if experts else "a dense layer"
        rows.append((f"Calls of the adapter's functions in {kind}", calls.total(), most))
    two, one = (decode_launches(layers).total() for layers in (2, 1))
    return [
        *rows,
        ("Calls of `inspect` in those layers", of_inspect, 0),
        ("Launches of a layer in a decode step", two - one, MOST_DECODE_LAUNCHES),
    ]


def main() -> int:
    if has_npu():
        print("Only the emulator counts launches. On a card, use --profile.")
        return 0
    with contextlib.redirect_stdout(io.StringIO()):  # The rank's warnings.
        (rows,) = on_npu(measure, deterministic=False)
    print("| Measure | Count | At most | Holds |\n| --- | --- | --- | --- |")
    for name, count, most in rows:
        print(f"| {name} | {count:g} | {most} | {'yes' if count <= most else 'NO'} |")
    return int(any(count > most for _, count, most in rows))


if __name__ == "__main__":
    sys.exit(main())

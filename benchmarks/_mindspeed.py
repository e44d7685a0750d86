"""Starts a checkout of MindSpeed r0.16 on the emulator, in a process where the adapter is off.

What MindSpeed compiles against CANN gets a stand-in of one launch, on the same operands. It has no
Triton here, so it sorts chunks with Megatron's code.
"""

import importlib
import importlib.abc
import importlib.machinery
import logging
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

_KERNEL_FLAGS = (
    "--use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb "
    "--position-embedding-type rope"
)
# It imports these at its start, and a step does not call them.
_UNUSED = (
    "acl",
    "pandas",
    "scipy",
    "torchair",
    "mindspeed.core.ssm.chunk_gated_delta_rule",
    "mindspeed.core.transformer.moe.moe_feature.fb_overlap",
    "mindspeed.ops.triton.l2norm",
)


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if any(f"{name}.".startswith(f"{unused}.") for unused in _UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def anything(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(__name__=name)

        vars(module)["__getattr__"] = anything


def start(checkout: str, flags: str) -> None:
    from npu_adapter import emulator

    emulator.start()
    # torch's compiler reads torch.cuda as it loads, and MindSpeed is about to replace that.
    importlib.import_module("torch._dynamo")
    extensions = importlib.import_module("torch.utils.cpp_extension")
    torch_npu: Any = importlib.import_module("torch_npu")
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    torch_npu.npu.init()
    torch_npu.unsupported_dtype = []
    _define_unpermute(torch_npu)
    compiled = _compiled_operators(torch_npu)
    vars(extensions)["load"] = lambda *_, **__: compiled
    sys.meta_path.insert(0, _Placeholders())
    sys.path.insert(0, checkout)
    sys.argv[1:] = f"{_KERNEL_FLAGS} {flags}".split()
    for module, builder in ("builder", "MindSpeedOpBuilder"), ("atb_builder", "AtbOpBuilder"):
        builders = importlib.import_module(f"mindspeed.op_builder.{module}")
        getattr(builders, builder).load = lambda *_, **__: compiled
    logging.disable(logging.WARNING)
    importlib.import_module("mindspeed.megatron_adaptor")
    # Its experts read their flags from megatron.training, which this release's wheel lacks.
    arguments = importlib.import_module("mindspeed.args_utils").get_mindspeed_args
    vars(arguments()).setdefault("fp8", None)
    training = sys.modules["megatron.training"] = ModuleType("megatron.training")
    vars(training)["get_args"] = arguments


def _define_unpermute(torch_npu: Any) -> None:
    """The wheel's operators, as MindSpeed calls them: without weights and without padding."""
    from npu_adapter.emulator.operators.definition import define

    def there(gradient: Any, index: Any, *_: Any) -> tuple[Any, None]:
        return gradient[index.argsort() // (len(index) // len(gradient))], None

    def back(rows: Any, index: Any, shape: list[int], **_: Any) -> tuple[Any, ...]:
        sums = rows[index].float().unflatten(0, (shape[0], -1)).sum(1)
        return sums.to(rows.dtype), index.clone(), index.clone(), None

    define(
        "_npu_moe_token_unpermute_with_routing_map(Tensor rows, Tensor index, int[] shape, *, "
        "Tensor? probs=None, Tensor? routing_map=None, bool drop_and_pad=False) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        back,
    )
    define(
        "npu_moe_token_unpermute_with_routing_map_grad(Tensor gradient, Tensor index, "
        "Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, Tensor? probs, "
        "bool drop_and_pad, int[] restore_shape) -> (Tensor, Tensor)",
        there,
    )
    torch_npu.npu_moe_token_unpermute_with_routing_map = None  # It only asks for the name.


def _compiled_operators(torch_npu: Any) -> SimpleNamespace:
    from npu_adapter.emulator.operators.definition import define

    def matmul_add(dy: Any, x: Any, total: Any) -> None:
        total.addmm_(dy.float().t(), x.float())

    def multiply(x: Any, weights: Any, ends: Any) -> Any:
        how = {"split_item": 3, "group_type": 0, "group_list_type": 0}
        return torch_npu.npu_grouped_matmul(x, weights, group_list=ends, **how)

    def grouped_add(x: Any, dy: Any, ends: Any, total: Any) -> None:
        torch_npu.npu_grouped_matmul_add_(total, x, dy, ends)

    define(
        "atb_matmul_add(Tensor dy, Tensor x, Tensor(a!) total) -> ()",
        matmul_add,
        flops=lambda call: 2 * call.dy.numel() * call.x.shape[-1],
    )
    return SimpleNamespace(
        npu_matmul_add_fp32=torch_npu.atb_matmul_add,
        npu_groupmatmul_add_fp32=grouped_add,
        npu_gmm=lambda x, weights, bias, ends, *_: multiply(x, weights, ends),
        npu_gmm_backward_fusion=lambda dy, w, ends, _: (multiply(dy, [w[0].mT], ends), [], []),
        npu_rotary_position_embedding=lambda x, cos, sin, _: torch_npu.npu_rotary_mul(x, cos, sin),
    )

"""Finds what is CUDA-specific in a syntax tree, and whether the adapter takes care of it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from npu_adapter.translation.exemptions import NVIDIA_PACKAGES
from npu_adapter.translation.questions import is_request
from npu_adapter.translation.rewrite import catches_import_error
from npu_adapter.translation.strings import is_cuda_string

Verdict = Literal["handled", "only under run", "not handled"]
Ruling = tuple[Verdict, str]

# torch.cuda's names for which translated code finds nothing that works.
_NO_COUNTERPART = re.compile(
    r"(memory\.)?(CUDAPluggableAllocator|CudaError|DeferredCudaCallError|GreenContext|check_error"
    r"|Complex\w+Storage|caching_allocator_(disabled|enable)|clock_rate|cudaStatus|cudart|_utils"
    r"|current_solver_handle|get_arch_list|get_gencode_flags|get_stream_from_external|has_half"
    r"|has_magma|is_tf32_supported|jiterator|list_gpu_processes|memory_usage|nccl|power_draw"
    r"|profiler|sparse|temperature|tunable)\b"
)
_NVIDIA_ONLY = {
    r"torch\.version\.cuda": "is None on an Ascend host",
    r"torch\._C\._cuda\w+": "is a private function of CUDA builds",
    r"torch\.backends\.(cuda|cudnn)\b.*": "has no effect on an NPU",
    r".*\.(ProcessGroupNCCL|is_nccl_available)\b.*": "there is no NCCL on an Ascend host",
    r".*\.ProfilerActivity\.CUDA": "profile with torch_npu.profiler",
    r".*\.(CUDAExtension|CUDA_HOME)": "CUDA code does not compile for an NPU",
    r".*\.cuda_stream": "an NPU stream's handle is npu_stream",
    r"triton\.(jit|autotune)": "a Triton kernel raises when translated code launches it",
}
VARIABLES = {
    r"CUDA_VISIBLE_DEVICES": "set ASCEND_RT_VISIBLE_DEVICES",
    r"PYTORCH_CUDA_ALLOC_CONF": "set PYTORCH_NPU_ALLOC_CONF",
    r"CUDA_LAUNCH_BLOCKING": "set ASCEND_LAUNCH_BLOCKING",
    r"(TORCH_)?NCCL_[A-Z0-9_]+": "HCCL does not read it",
}
_TRANSLATED: Ruling = "only under run", "needs translation"


class Use(NamedTuple):
    line: int
    what: str
    verdict: Verdict
    note: str


def find_uses(tree: ast.Module) -> list[Use]:
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    aliases: dict[str, str] = {}
    uses = [use for node in parents for use in _imports(node, parents, aliases)]
    for node, parent in parents.items():
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            what, ruling = repr(node.value), _rule_on_string(node, parents)
        elif isinstance(node, ast.Attribute) and not isinstance(parent, ast.Attribute):
            what = _dotted(node, aliases)
            ruling = _rule_on_name(what, is_called=getattr(parent, "func", None) is node)
        else:
            continue
        if ruling:
            uses.append(Use(node.lineno, what, *ruling))
    return sorted(set(uses))


def _dotted(node: ast.expr, aliases: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value, aliases)}.{node.attr}"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "(...)"


def _ancestors(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[tuple[ast.AST, ast.AST]]:
    while node in parents:
        yield node, parents[node]
        node = parents[node]


def _imports(node: ast.AST, parents: dict[ast.AST, ast.AST], aliases: dict[str, str]) -> list[Use]:
    if not isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "level", None):
        return []
    guarded = any(
        isinstance(outer, ast.Try)
        and inner in outer.body
        and any(map(catches_import_error, outer.handlers))
        for inner, outer in _ancestors(node, parents)
    )
    uses = []
    for alias in node.names:
        path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        if alias.asname or isinstance(node, ast.ImportFrom):
            aliases[alias.asname or alias.name] = path
        package = path.partition(".")[0]
        ruling: Ruling | None
        if package == "triton":
            ruling = _TRANSLATED
        elif package in NVIDIA_PACKAGES:
            ruling = ("handled", "optional") if guarded else ("not handled", "needs NVIDIA's cards")
        else:
            ruling = _rule_on_name(path, is_called=False)
        if ruling:
            uses.append(Use(node.lineno, f"import {path}", *ruling))
    return uses


def _rule_on_name(name: str, is_called: bool) -> Ruling | None:
    if name.startswith("torch.cuda."):
        member = name.removeprefix("torch.cuda.")
        if _NO_COUNTERPART.match(member):
            return "not handled", "has no counterpart in torch_npu"
        # These reach the NPU through functions that are forwarded.
        if ("." not in member and is_request(member)) or member.startswith(("amp.", "nvtx.")):
            return "handled", "forwarded"
        return _TRANSLATED
    for pattern, note in _NVIDIA_ONLY.items():
        if re.fullmatch(pattern, name):
            return "not handled", note
    if name.endswith(".cuda") and is_called:
        return "handled", "forwarded"
    if name == "torch.compile":
        return "only under run", "becomes eager; otherwise it needs Triton for Ascend"
    return _TRANSLATED if name.endswith(".is_cuda") else None


def _rule_on_string(node: ast.Constant, parents: dict[ast.AST, ast.AST]) -> Ruling | None:
    text, parent = str(node.value), parents[node]
    if isinstance(parent, ast.Expr):
        return None
    compared = any(
        isinstance(outer, ast.Compare | ast.MatchValue) for _, outer in _ancestors(node, parents)
    )
    if is_cuda_string(text):
        if isinstance(parent, ast.JoinedStr) and (text != "cuda:" or len(parent.values) != 2):
            return None
        return _TRANSLATED if compared or text.startswith("torch.") else ("handled", "forwarded")
    if re.fullmatch(r"(.*:)?nccl(,.*)?", text, re.IGNORECASE):
        return ("not handled", "the backend is named hccl") if compared else ("handled", "mapped")
    for pattern, note in VARIABLES.items():
        if re.fullmatch(pattern, text):
            return "not handled", note
    return None

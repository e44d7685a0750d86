"""Advice on the variables that torch_npu and HCCL read at the start of a job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from npu_adapter.doctor.diagnosis import Finding

# What Ascend's own training scripts set, by the names that would make the advice needless.
_ADVISED = {
    ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"): (
        "the allocator can lose memory to fragmentation",
        "Set it to expandable_segments:True for a job without vLLM, whose sleep mode refuses that.",
    ),
    ("TASK_QUEUE_ENABLE",): (
        "more of each kernel launch runs in the main thread",
        "Set it to 2 for a job without vLLM, whose graph capture refuses that. It can raise the "
        "peak memory.",
    ),
    ("CPU_AFFINITY_CONF",): (
        "the ranks of a host compete for the same cores",
        "Set it to 1, which gives each card its own share, unless your scheduler binds cores.",
    ),
    ("HCCL_BUFFSIZE",): (
        "each communicator in use takes 2 x 200 MB that torch's statistics and a dry run omit",
        "If memory is short, lower it, in MB, or give single groups an hccl_buffer_size.",
    ),
}
# What stops vLLM-Ascend's rollouts, and the way out.
_BREAKS_VLLM = {
    "PYTORCH_NPU_ALLOC_CONF": (
        "expandable_segments:True",
        "sleep mode",
        "Unset it for jobs with rollouts. verl switches that setting itself as it runs.",
    ),
    "TASK_QUEUE_ENABLE": (
        "2",
        "graph capture",
        "Set it to 1 for jobs with rollouts, or under verl set VLLM_ASCEND_TASK_QUEUE_ENABLE=1.",
    ),
}


def advise(environ: Mapping[str, str], has_vllm: bool = False) -> Iterator[Finding]:
    for names, (effect, fix) in _ADVISED.items():
        if has_vllm and names[0] in _BREAKS_VLLM:
            value, part, way_out = _BREAKS_VLLM[names[0]]
            if value in environ.get(names[0], ""):
                problem = f"{names[0]} holds {value}, which vLLM-Ascend's {part} refuses."
                yield Finding("warning", problem, way_out)
        elif not any(name in environ for name in names):
            yield Finding("note", f"{names[0]} is not set, so {effect}.", fix)


def check(environ: Mapping[str, str]) -> Iterator[Finding]:
    connect = environ.get("HCCL_CONNECT_TIMEOUT", "120")
    if not (connect.isdecimal() and 120 <= int(connect) <= 7200):
        yield Finding(
            "error",
            "HCCL_CONNECT_TIMEOUT is not a number of seconds from 120 to 7200, which HCCL demands.",
            "Unset it, and the process group's timeout is used.",
        )
    event, execution = (
        environ.get("HCCL_EVENT_TIMEOUT", ""),
        environ.get("HCCL_EXEC_TIMEOUT", "1836"),
    )
    if event.isdecimal() and execution.isdecimal() and 0 < int(event) <= int(execution):
        yield Finding(
            "warning",
            "HCCL_EVENT_TIMEOUT is not above HCCL_EXEC_TIMEOUT, so it ends a long wait first.",
            "Unset it, and it follows HCCL_EXEC_TIMEOUT.",
        )
    if environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        yield Finding(
            "warning",
            "ASCEND_LAUNCH_BLOCKING=1 makes the host wait for every kernel.",
            "Unset it, unless you are looking for the kernel that fails.",
        )

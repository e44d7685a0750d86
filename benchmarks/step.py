"""Published models at full size: counts on shapes and a roofline, against their targets.

Nothing is timed. The count is that of npu-adapter plan. Each job runs on the Megatron release that
its row names, through ci/environment. Given a checkout of MindSpeed r0.16, Qwen3 runs under it too.
"""

import argparse
import ast
import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._jobs import HOST_JOBS, JOBS, QWEN

ROOT = Path(__file__).parents[1]
#: MindSpeed's best settings: its flags, and further fields of the config. Its local spec fuses
#: every linear's weight gradient, and its TE spec only those of the column linears.
MINDSPEED: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-8b": ("", {}),
    "qwen3-30b": (
        "--moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-permute-fusion "
        "--gemm-gradient-accumulation-fusion",
        {"moe_permute_fusion": True},
    ),
}

Found = dict[str, Any]


class Row(NamedTuple):
    title: str
    job: str
    value: Callable[[Found], float]
    most: float | None = None
    release: str = "0.18"
    #: The job whose value is taken off this one's.
    less: str | None = None


def layers_ms(found: Found) -> float:
    return 1000 * found["layers"]["seconds"]


def all_launches(found: Found) -> float:
    return found["layers"]["launches"]


def launches(job: str) -> Callable[[Found], float]:
    return lambda found: all_launches(found) / JOBS[job].layers


def above_rest(found: Found) -> float:
    return found["above_rest"] / 2**30


def micro_batch_ms(name: str, with_optimizer: bool = False) -> Callable[[Found], float]:
    whole = QWEN[name]

    def value(found: Found) -> float:
        layers = found["layers"]["seconds"] / whole.job.layers * whole.layers
        stepping = found["for_a_parameter"]["seconds"] * whole.parameters / whole.batch
        return 1000 * (found["ends"]["seconds"] + layers + stepping * with_optimizer)

    return value


DENSE, MOE = QWEN
ROWS = [
    *(
        Row("DeepSeek-V3.2 at 32k: GiB above rest", "dsa-32k", above_rest, 40, f"0.{minor}")
        for minor in range(16, 22)
    ),
    Row("Its layer, ms", "dsa-32k", layers_ms, 1800, "0.19"),
    Row("With the sparse indexer loss", "dsa-32k-sparse-loss", layers_ms, 894, "0.19"),
    Row("With dense attention", "mla-dense-32k", layers_ms),
    Row("Qwen3-Next, four layers, ms", "qwen3-next-4k", layers_ms, 95),
    Row("Their launches", "qwen3-next-4k", all_launches, 1800),
    Row("A Mamba-2 layer at 8k, ms", "mamba2", layers_ms, 65),
    Row("gpt-oss, two layers, ms", "gpt-oss", layers_ms, 34),
    Row("Launches of a decode layer", "decode", all_launches, 21, less="decode-one-layer"),
    Row("Qwen3-8B micro-batch, ms", DENSE, micro_batch_ms(DENSE), 718),
    Row("With its share of the optimizer", DENSE, micro_batch_ms(DENSE, True), 718),
    Row("Qwen3-30B-A3B micro-batch, ms", MOE, micro_batch_ms(MOE), 450),
    Row("With its share of the optimizer", MOE, micro_batch_ms(MOE, True), 450),
    Row("What an fp32 router adds", f"{MOE}-fp32-router", micro_batch_ms(MOE), 8, less=MOE),
    Row("With all experts on the rank", f"{MOE}-one-rank", micro_batch_ms(MOE)),
    Row("Launches of a dense layer", DENSE, launches(DENSE), 43),
    Row("Launches of an MoE layer", MOE, launches(MOE)),
    Row("Launches on the AI CPU, two MoE layers", MOE, lambda found: found["ai_cpu"], 0),
    Row("Bytes that the loss moves for a logit", DENSE, lambda found: found["bytes_for_a_logit"]),
    Row(
        "Bytes that the optimizer moves for a parameter",
        DENSE,
        lambda found: found["for_a_parameter"]["bytes"],
        46,
    ),
    Row("Its temporary bytes", DENSE, lambda found: found["for_a_parameter"]["temporary_bytes"], 0),
    Row("GiB above rest, two dense layers", DENSE, above_rest, 3.7),
    *(
        Row(title, job, lambda found, key=key: found[key], most, "0.16")  # type: ignore[misc]
        for job, most_calls, most_waits in zip(HOST_JOBS, (230, 400, 500), (0, 1, 1), strict=True)
        for title, key, most in (
            ("Calls of our own functions in a layer", "calls", most_calls),
            ("Calls of inspect's", "inspect", 0),
            ("Host waits and blocking copies", "waits", most_waits),
        )
    ),
]


def work(request: Found) -> None:
    """Import Megatron once, and fork for each job."""
    if request["mindspeed"]:
        from benchmarks import _mindspeed

        (name,) = request["jobs"]
        _mindspeed.start(request["mindspeed"], MINDSPEED[name][0])
    else:
        import npu_adapter  # noqa: F401
    import megatron.core.models.gpt  # noqa: F401

    from benchmarks import _device_work, _host_work
    from npu_adapter.launch.process import in_forks

    def count(name: str) -> Found | None:
        job = (JOBS | HOST_JOBS)[name].but(**request["config"])
        if request["mindspeed"]:
            job = replace(job.but(**MINDSPEED[name][1]), spec="local")
        job = replace(job, tokens=request["tokens"] or job.tokens)
        os.environ.update(RANK="0", WORLD_SIZE=str(job.ranks))
        try:
            if name in HOST_JOBS:
                return _host_work.count(job)
            return _device_work.count(job, is_ours=not request["mindspeed"])
        except Exception:
            return {"error": traceback.format_exc()}

    calls = [functools.partial(count, name) for name in request["jobs"]]
    # MindSpeed uses the device as it starts, and a fork could not.
    ended = [(calls[0](), "")] if request["mindspeed"] else in_forks(calls, at_once=1)
    found = [result or {"error": log[-4000:]} for result, log in ended]
    Path(request["answer"]).write_text(json.dumps(found))


def measure(jobs: list[str], release: str, args: Any, mindspeed: str = "") -> dict[str, Found]:
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    env |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "1"}
    env |= {"NPU_ADAPTER": "0"} if mindspeed else {"NPU_ADAPTER_EMULATE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        request: Found = {"jobs": jobs, "mindspeed": mindspeed, "answer": str(answer)}
        request |= {"config": dict(args.set), "tokens": args.tokens}
        command = [str(ROOT / "ci/environment"), release, "-W", "ignore", "-m", "benchmarks.step"]
        command += ["--worker", json.dumps(request)]
        ran = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, timeout=3000)
        if ran.returncode:
            return {job: {"error": ran.stderr.decode(errors="replace")[-4000:]} for job in jobs}
        return dict(zip(jobs, json.loads(answer.read_text()), strict=True))


def value_of(row: Row, found: dict[str, Found]) -> float | None:
    """To a tenth, as it is printed."""
    if any("error" in found.get(job, {"error": ""}) for job in (row.job, row.less) if job):
        return None
    return round(row.value(found[row.job]) - (row.value(found[row.less]) if row.less else 0), 1)


def print_sites(found: Found, most: int, by_launches: bool) -> None:
    if "functions" in found:
        for function, calls in found["functions"][:most]:
            print(f"{calls:6} {function}")
        return
    for part in "layers", "ends":
        lines: dict[str, Counter[str]] = defaultdict(Counter)
        operators = defaultdict(list)
        for _, line, operator, totals in (site for site in found["sites"] if site[0] == part):
            lines[line].update(totals, over=totals["seconds"] - totals["matmul_seconds"])
            operators[line].append(operator)
        ms = {key: f"{1000 * found[part][key]:.2f} ms" for key in ("seconds", "matmul_seconds")}
        print(f"\n{part}: {ms['seconds']}, matmuls {ms['matmul_seconds']}, ", end="")
        print(f"{found[part]['launches']} launches\nms over  matmuls  launches  line")
        order = "launches" if by_launches else "over"
        for line in sorted(lines, key=lambda line: -lines[line][order])[:most]:
            over, matmuls = (1000 * lines[line][key] for key in ("over", "matmul_seconds"))
            print(f"{over:7.2f} {matmuls:8.2f} {lines[line]['launches']:9}  {line}", end=" ")
            print(", ".join(operators[line]))
    print(f"\n{above_rest(found):.2f} GiB above rest.", *found["fallbacks"], sep="\nFallback: ")


def assignment(text: str) -> tuple[str, Any]:
    field, _, value = text.partition("=")
    try:
        return field, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return field, value


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    add, names = parser.add_argument, [*JOBS, *HOST_JOBS]
    add("jobs", nargs="*", metavar="JOB", help=f"only the rows of: {', '.join(names)}")
    add("--release", help="run on this release of Megatron, whichever the rows name")
    add("--sites", type=int, default=0, metavar="N", help="list each job's N costliest lines")
    add("--by-launches", action="store_true", help="rank those by launches, and not by time")
    add(
        "--set",
        type=assignment,
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="of the config",
    )
    add("--tokens", type=int, help="another sequence length")
    add(
        "--mindspeed",
        default=os.environ.get("MINDSPEED"),
        metavar="FOLDER",
        help="a checkout of MindSpeed r0.16 (default: $MINDSPEED)",
    )
    add("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := sorted(set(args.jobs) - set(names)):
        parser.error(f"no job named {', '.join(unknown)}; choose from {', '.join(names)}")
    if args.mindspeed and not Path(args.mindspeed, "mindspeed/megatron_adaptor.py").is_file():
        parser.error(
            f"{args.mindspeed} is not MindSpeed's top folder: it has no mindspeed package."
        )
    return args


def main() -> int:
    args = arguments()
    if args.worker:
        work(args.worker)
        return 0
    rows = [row._replace(release=args.release or row.release) for row in ROWS]
    rows = list(dict.fromkeys(row for row in rows if row.job in (args.jobs or [row.job])))
    wanted: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        wanted[row.release] |= dict.fromkeys(filter(None, (row.job, row.less)))
    ours = {release: measure(list(jobs), release, args) for release, jobs in wanted.items()}
    theirs: dict[str, Found] = {}
    for job in MINDSPEED:
        if args.mindspeed and job in (args.jobs or MINDSPEED):
            theirs |= measure([job], "0.16", args, str(Path(args.mindspeed).resolve()))

    print("Counted on the emulator. The times are a roofline, not timings.\n")
    print(
        "| Measure | Job | Megatron | npu_adapter | MindSpeed | At most | Holds |\n"
        + "|---" * 7
        + "|"
    )
    holds = True
    for row in rows:
        value = value_of(row, ours[row.release])
        is_met = value is not None and (row.most is None or value <= row.most)
        cells = ["" if x is None else f"{x:g}" for x in (value, value_of(row, theirs), row.most)]
        verdict = "NO" if not is_met else "" if row.most is None else "yes"
        print("|", " | ".join([row.title, row.job, row.release, *cells, verdict]), "|")
        holds &= is_met
    for side, jobs in {**ours, "MindSpeed": theirs}.items():
        for job, found in jobs.items():
            if "error" in found:
                print(f"\n{job} failed on {side}:\n{found['error']}")
                holds = False
            elif args.sites:
                print(f"\n### {job} on {side}")
                print_sites(found, args.sites, args.by_launches)
    if not args.mindspeed:
        print("\nTo run MindSpeed too, set MINDSPEED to a checkout of r0.16.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())

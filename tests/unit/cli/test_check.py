import ast
import json
import os
import pkgutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from npu_adapter.patching.catalogue import built_in_patches
from tests.support.command import npu_adapter
from tests.support.ports import free_port
from tests.support.ranks import ROOT, clean_env, on_npu

OPS = ROOT / "npu_adapter/ops"


def operators_by_kernel():
    """The torch_npu operators that each module or package of npu_adapter.ops names."""
    found = {}
    for path in OPS.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("npu_"):
                found.setdefault(kernel_of(path), set()).add(node.attr)
    return found


def kernel_of(path):
    return Path(path).relative_to(OPS).parts[0].removesuffix(".py")


def kernels():
    """The patches that have a namesake in npu_adapter.ops."""
    in_ops = {module.name for module in pkgutil.iter_modules([str(OPS)])}
    return {patch.name: patch for patch in built_in_patches() if patch.name in in_ops}


def test_a_kernel_has_one_name_in_every_folder():
    checked = {path.stem for path in ROOT.glob("npu_adapter/acceptance/kernels/[a-z]*.py")}
    assert checked == set(kernels()) >= set(operators_by_kernel())
    for name, operators in operators_by_kernel().items():
        if name == "fp8":  # Its experts obey the switch of the grouped matmul too.
            operators -= set(kernels()["grouped_matmul"].operators)
        assert operators <= set(kernels()[name].operators), f"patches/{name}.py: operators="
        assert (ROOT / f"npu_adapter/emulator/operators/{name}.py").exists()


def plant(folder, code):
    """Run `code` in each process that the command opens the device in."""
    (folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'acceptance.worker' in ' '.join(sys.orig_argv):\n"
        "    import npu_adapter; npu_adapter.status(); import torch, torch_npu\n"
        + textwrap.indent(textwrap.dedent(code), "    ")
    )
    return {"PYTHONPATH": str(folder)}


def by_name(report):
    return {entry["name"]: entry for entry in report["checks"]}


def run_check(name):
    """On the chip that it needs."""
    from npu_adapter.acceptance import worker

    chip = {"NPU_ADAPTER_CHIP": "A5"} if worker.CHECKS[name][0].needs_a5 else {}
    with mock.patch.dict(os.environ, chip):
        return worker.run(name, "unused")


def outcomes(*groups):
    from npu_adapter.acceptance import worker

    off = {patch.name for patch in built_in_patches() if not patch.default}
    checks = [check for check in worker.load_checks() if check.patch not in off]
    chosen = [check.name for check in checks if check.name.startswith(groups)]
    return {name: run_check(name) for name in chosen}


def _run_and_trace_the_operators():
    import torch

    from npu_adapter.acceptance.worker import load_checks

    entered, checks = set(), load_checks()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    with torch.autograd.set_multithreading_enabled(False):  # Or backward would go unseen.
        results = outcomes("kernels.", "attention.", "generators.", "timings.")
    sys.setprofile(None)
    files = [Path(file).resolve() for file in entered]
    return results, {kernel_of(file) for file in files if file.is_relative_to(OPS)}, checks


def test_the_checks_pass_and_reach_every_module_of_ops():
    ((results, modules, checks),) = on_npu(_run_and_trace_the_operators)
    assert {name: r for name, r in results.items() if r["outcome"] != "right"} == {}
    # A module of constants alone has nothing to enter, and device_cache only decorates at import.
    with_code = {kernel_of(path) for path in OPS.rglob("*.py") if "def " in path.read_text()}
    assert modules >= with_code - {"device_cache"}
    patches = {check.patch for check in checks} - {None}
    assert set(kernels()) <= patches <= {patch.name for patch in built_in_patches()}
    timed = {check.patch for check in checks if check.name.startswith("timings.")}
    assert timed >= set(kernels()), "add a @timing to acceptance/kernels/NAME.py"
    # A probe may leave a card in a bad state, and this one leaves a rank on another's card.
    assert checks == sorted(checks, key=lambda check: not check.relied_on)
    assert checks[-1].name == "probes.shared_card"


def _timings_by_a_clock_that_the_routes_advance():
    from npu_adapter.acceptance import timings, worker

    now = [0.0]
    timings.time = SimpleNamespace(perf_counter=lambda: now[0])

    def taking(*milliseconds):
        return [lambda ms=ms: now.append(now.pop() + ms / 1000) for ms in milliseconds]

    def fast():
        return taking(1, 3)

    def slow():
        return taking(5, 2)

    def large():
        raise RuntimeError("out of memory")

    for pair in fast, slow, large:
        timings.timing(f"a {pair.__name__} one", "rope", fix="And more.")(pair)
    emulated = worker.run("timings.fast", "unused")
    timings.emulator = SimpleNamespace(is_running=lambda: False)
    names = "timings.fast", "timings.slow", "timings.large"
    return emulated, [(worker.CHECKS[name][0], worker.run(name, "unused")) for name in names]


def test_a_slower_kernel_is_named_with_its_switch_and_the_emulator_gives_no_time(capsys):
    from npu_adapter.acceptance.supervisor import _verdict
    from npu_adapter.cli.check_command import _print_timings

    ((emulated, answers),) = on_npu(_timings_by_a_clock_that_the_routes_advance)
    assert _verdict(answers[0][0], [emulated])["status"] == "untimed"
    capsys.readouterr()
    _print_timings([{"claim": c.claim, **_verdict(c, [answer])} for c, answer in answers])
    text = " ".join(capsys.readouterr().out.split())
    assert "faster 1.000 3.000 a fast one. slower 5.000 2.000 a slow one." in text
    assert "NPU_ADAPTER_DISABLE=rope. And more. untimed a large one: RuntimeError: out of" in text


def test_two_checks_cannot_share_a_name(monkeypatch):
    from npu_adapter.acceptance import definition

    monkeypatch.setattr(definition, "CHECKS", {})
    definition.probe("one", name="twice")(lambda: None)
    with pytest.raises(ValueError, match=r"has a check probes\.twice"):
        definition.probe("another", name="twice")(lambda: None)


def _blame_for_wrong_kernels(operators, named):
    import torch
    import torch_npu
    from torch.utils._pytree import tree_map_only

    from npu_adapter.acceptance import worker

    groups = "kernels.", "attention."
    names = [c.name for c in worker.load_checks() if c.patch and c.name.startswith(groups)]
    called, users, blamed = set(), {}, {}
    source = "".join(path.read_text() for path in OPS.rglob("*.py"))
    homes = {op: torch.ops.npu if f"ops.npu.{op}(" in source else torch_npu for op in operators}
    right = {kernel: getattr(home, kernel) for kernel, home in homes.items()}

    def spoil_by(kernel, factor):
        def call(*args, **kwargs):
            called.add(kernel)
            result = right[kernel](*args, **kwargs)
            if kernel == "npu_lightning_indexer":  # Its only result is indices.
                return (result[0] / factor).int(), result[1]

            def spoil(t):
                if not t.is_floating_point():
                    return t
                wrong = (t.float() * factor).to(t.dtype) if t.itemsize == 1 else t * factor
                return t.copy_(wrong) if kernel.endswith("_") else wrong

            return tree_map_only(torch.Tensor, spoil, result)

        setattr(homes[kernel], kernel, call)

    for kernel in operators:
        spoil_by(kernel, 1)
    for name in names:
        called.clear()
        run_check(name)
        for kernel in called:
            users.setdefault(kernel, []).append(name)
    for kernel, callers in users.items():
        # Other patches may use it too, as a prefill does attention's. Its own must tell.
        own = (c for c in callers if kernel in named.get(worker.CHECKS[c][0].patch, ()))
        name = next(own, callers[0])
        spoil_by(kernel, 1.04)
        if run_check(name)["outcome"] == "wrong":
            blamed[kernel] = worker.CHECKS[name][0].patch
        spoil_by(kernel, 1)
    return blamed


def test_any_kernel_of_ops_that_is_four_percent_off_is_caught():
    """Fails when an operator is added to npu_adapter/ops without a check."""
    named = operators_by_kernel()
    del named["tp_overlap"]  # It takes two ranks, and its parity file has this test.
    operators = set().union(*named.values())
    (blamed,) = on_npu(_blame_for_wrong_kernels, sorted(operators), named)
    assert set(blamed) == operators
    assert not {op: patch for op, patch in blamed.items() if op not in named.get(patch, ())}


def test_a_wrong_gradient_names_its_patch_and_a_crash_loses_nothing(tmp_path):
    env = plant(
        tmp_path,
        """
        right = torch_npu.npu_swiglu_backward
        torch_npu.npu_swiglu_backward = lambda *arguments: right(*arguments) * 1.04
        def die(*arguments):
            print("aicore error", os.environ["HF_TOKEN"], flush=True)
            os.kill(os.getpid(), 9)
        torch_npu.npu_rotary_mul = die
        """,
    )
    only = "kernels.rms_norm,kernels.rotary,kernels.swiglu,kernels.token_permute"
    only += ",probes.strided_swiglu"
    env.update(HF_TOKEN="hf_hunter2", NPU_ADAPTER_DISABLE="norm")
    result = npu_adapter("check", "--emulate", "--only", only, cwd=tmp_path, **env)
    text = (tmp_path / "npu-adapter-check.json").read_text()
    report = json.loads(text)
    checks = by_name(report)

    assert (result.returncode, report["result"]) == (1, "failed")
    assert {name: entry["status"] for name, entry in checks.items()} == {
        "kernels.rms_norm": "skipped",
        "kernels.rotary": "failed",
        "kernels.swiglu": "failed",
        "kernels.token_permute": "passed",
        "probes.strided_swiglu": "no",
    }
    assert "the gradient of the input" in checks["kernels.swiglu"]["detail"]
    assert "status -9. aicore error ***" in checks["kernels.rotary"]["detail"]
    for part in ("NPU_ADAPTER_DISABLE=swiglu", "NPU_ADAPTER_DISABLE=rope", "EMULATED"):
        assert part in result.stdout and part in text
    assert "[ 3/5] kernels.swiglu" in result.stderr
    assert "hunter2" not in text + result.stdout + result.stderr
    assert not list(tmp_path.glob(".npu-adapter-*"))


@pytest.mark.parametrize(
    ("arguments", "env", "told"),
    [
        ((), {"ASCEND_RT_VISIBLE_DEVICES": ""}, "nothing to check (no NPU"),
        ((), {"NPU_ADAPTER": "0"}, "nothing to check (NPU_ADAPTER=0)"),
        ((), {"NPU_ADAPTER_DISABLE": "nrom"}, "Did you mean norm?"),
        (("--report", "missing/report.json"), {}, "Give another --report"),
        (("--report", "."), {}, "not a plain file"),
        (("--timeout", "nan"), {}, "positive number"),
    ],
)
def test_refusals_end_with_status_2_and_write_nothing(tmp_path, arguments, env, told):
    result = npu_adapter("check", *arguments, cwd=tmp_path, **env)
    assert (result.returncode, result.stdout) == (2, "")
    assert told in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_only_takes_groups_and_patches_and_brings_what_a_check_follows():
    from npu_adapter.acceptance.definition import Check
    from npu_adapter.acceptance.supervisor import select
    from npu_adapter.errors import AdapterError

    checks = [Check("a.x", "", "rope"), Check("b.save", ""), Check("b.load", "", follows="b.save")]
    assert select(checks, "RoPE") == select(checks, "a") == checks[:1]
    assert select(checks, "b.load") == checks[1:]
    for mistake in "rpoe", "":
        with pytest.raises(AdapterError, match="names no check"):
            select(checks, mistake)


def torchrun(folder, *arguments, **env):
    port = free_port()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "npu_adapter", "check"]
    command += ["--emulate", "--json", *arguments]
    result = subprocess.run(
        command, cwd=folder, env=clean_env(**env), capture_output=True, text=True, timeout=800
    )
    print(result.stderr[-6000:])
    report = json.loads(result.stdout)
    assert report == json.loads((folder / "npu-adapter-check.json").read_text())
    return result.returncode, report


@pytest.mark.slow
def test_everything_runs_under_torchrun_and_one_bad_card_is_named(tmp_path):
    env = plant(
        tmp_path,
        """
        right = torch_npu.npu_moe_token_unpermute
        if os.environ["RANK"] == "1":
            torch_npu.npu_moe_token_unpermute = lambda *arguments: right(*arguments) * 1.04
        """,
    )
    status, report = torchrun(tmp_path, **env)
    assert (status, report["ranks"], report["emulated"], report["not_run"]) == (1, 2, True, [])
    expected = "passed", "yes", "no", "untimed"
    asked = [entry for entry in report["checks"] if entry["patch"] not in report["patches_off"]]
    for_an_a5 = [entry for entry in asked if entry["patch"] == "fp8"]
    assert {entry["status"] for entry in for_an_a5} == {"skipped"}
    (bad,) = [e for e in asked if e["status"] not in expected and e not in for_an_a5]
    assert (bad["name"], bad["ranks"]) == ("kernels.token_permute", [1])
    assert by_name(report)["training.resume"]["status"] == "passed"
    # A probe that says no must have been refused by the device, and not have a slip of its own.
    for probe in (entry for entry in report["checks"] if entry.get("outcome") == "raised"):
        assert probe["detail"].startswith(("RuntimeError", "NotImplementedError")), probe


@pytest.mark.slow
def test_a_probe_that_hangs_is_no_failure_and_a_signal_leaves_the_report(tmp_path):
    env = plant(
        tmp_path,
        """
        torch_npu.npu_rotary_mul = lambda *arguments: time.sleep(600)
        torch_npu.npu_swiglu = lambda *arguments: os.kill(os.getppid(), 15) or time.sleep(600)
        """,
    )
    only = "probes.strided_swiglu,probes.scaled_angles"
    arguments = "--emulate", "--json", "--timeout=3", "--only", only
    result = npu_adapter("check", *arguments, cwd=tmp_path, **env)
    assert (result.returncode, result.report["result"]) == (2, "incomplete")
    assert [(e["status"], e["outcome"]) for e in result.report["checks"]] == [("no", "hung")]
    assert result.report["not_run"] == ["probes.strided_swiglu"]
    assert json.loads((tmp_path / "npu-adapter-check.json").read_text()) == result.report


def _train_with_faults(folder):
    import torch_npu
    from megatron.core import dist_checkpointing

    os.chdir(folder)
    good = outcomes("training.")
    load = dist_checkpointing.load

    def without_the_default_generator(*arguments):
        state = load(*arguments)
        return {**state, "rng": (torch_npu.npu.get_rng_state(), state["rng"][1])}

    dist_checkpointing.load = without_the_default_generator
    forgetful = outcomes("training.resume")
    right = torch_npu.npu_swiglu_backward
    torch_npu.npu_swiglu_backward = lambda *arguments: right(*arguments) * 1.2
    return good, {**forgetful, **outcomes("training.step")}


def test_the_training_checks_notice_a_wrong_gradient_and_a_lost_generator(tmp_path):
    ((good, bad),) = on_npu(_train_with_faults, tmp_path)
    assert [result["outcome"] for result in good.values()] == ["right"] * 3, good
    assert [result["outcome"] for result in bad.values()] == ["wrong"] * 2, bad


@pytest.mark.slow
def test_the_checks_of_fp8_run_on_an_a5_and_are_skipped_on_other_chips(tmp_path):
    for chip, status in (("A3", "skipped"), ("A5", "passed")):
        only = "--only=kernels.fp8_mxfp8", "--report=report.json"
        npu_adapter("check", "--emulate", *only, cwd=tmp_path, NPU_ADAPTER_CHIP=chip)
        (entry,) = json.loads((tmp_path / "report.json").read_text())["checks"]
        assert entry["status"] == status

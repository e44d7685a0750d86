import ast
import json
import os

import pytest

from npu_adapter.scanning import notebooks
from npu_adapter.scanning.cuda_uses import find_uses
from tests.support.command import npu_adapter

HANDLED, RUN, NOT = "handled", "only under run", "not handled"


@pytest.mark.parametrize(
    ("source", "verdicts"),
    [
        ("torch.cuda.set_device(0)", [HANDLED]),
        ("x.cuda().to(f'cuda:{i}')", [HANDLED, HANDLED]),
        ("init_process_group('nccl')", [HANDLED]),
        ("try:\n    import apex\nexcept ImportError:\n    pass", [HANDLED]),
        ("torch.cuda.is_available()", [RUN]),
        ("import torch as t\nt.cuda.device_count()", [RUN]),
        ("from torch.cuda import is_available", [RUN]),
        ("x.is_cuda or x.device.type == 'cuda'", [RUN, RUN]),
        ("torch.compile(f)", [RUN]),
        ("torch.cuda.cudart().cudaProfilerStart()", [NOT]),
        ("from flash_attn import flash_attn_func", [NOT]),
        ("get_backend() == 'nccl'", [NOT]),
        ("os.environ['CUDA_VISIBLE_DEVICES']", [NOT]),
        ("dist.ProcessGroupNCCL.Options()", [NOT]),
        ("import triton\n@triton.jit\ndef f(): pass", [RUN, NOT]),
        ("'cuda'\nargs.cuda\nload('cuda_run/x.pt', f'cuda{x}')  # torch.cuda.init()", []),
    ],
)
def test_verdicts(source, verdicts):
    assert [use.verdict for use in find_uses(ast.parse(source))] == verdicts


def test_awkward_files_do_not_stop_it_and_nothing_is_run(tmp_path):
    package = tmp_path / "framework"
    package.mkdir()
    files = {
        "__init__.py": b"open('ran', 'w')\nx.cuda()\n",
        "bom.py": b"\xef\xbb\xbf\r\nx.cuda()\r\n",
        "gbk.py": "# coding: gbk\nx.cuda('\u6607\u817e')\n".encode("gbk"),
        "broken.py": b"x.cuda()\ndef (\n",
        "binary.py": b"\x00\xff",
    }
    for name, content in files.items():
        (package / name).write_bytes(content)
    result = npu_adapter("scan", "--json", "framework", PYTHONPATH=str(tmp_path))
    found = {(f["file"].split("/")[-1], f["line"]) for f in result.report["findings"]}
    assert found == {("__init__.py", 2), ("bom.py", 2), ("gbk.py", 2)}
    assert [u["file"].split("/")[-1] for u in result.report["unreadable"]] == [
        "binary.py",
        "broken.py",
    ]
    assert result.returncode == 1
    assert npu_adapter("scan", "framework.bom", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "ran").exists()


def test_a_translated_package_needs_no_launcher(tmp_path):
    (tmp_path / "bridge").mkdir()
    (tmp_path / "bridge/\x1b[2J.py").write_text("x.is_cuda\n")
    plain = npu_adapter("scan", tmp_path).stdout
    assert "0 handled, 1 only under run" in plain
    assert "\x1b" not in plain
    assert (
        "1 handled, 0 only" in npu_adapter("scan", tmp_path, NPU_ADAPTER_TRANSLATE="bridge").stdout
    )


def test_nothing_to_scan_is_an_error(tmp_path):
    assert npu_adapter("scan", "no_such_package").returncode == 2
    assert "no Python files" in npu_adapter("scan", tmp_path).stderr


def test_it_reads_links_and_notebooks_and_is_not_misled_by_a_folders_name(tmp_path):
    job = tmp_path / "megatron" / "job"
    job.mkdir(parents=True)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/model.py").write_text("import flash_attn")
    (job / "linked").symlink_to(tmp_path / "shared")
    (job / "loop").symlink_to(job)
    (job / "train.py").write_text("x.is_cuda")
    os.mkfifo(job / "pipe.py")
    cells = ["!ls\nfor i in x:\n    %time x.is_cuda\n", "%%bash\nimport apex (", ["import apex"]]
    notebook = {"cells": [{"cell_type": "code", "source": source} for source in cells]}
    (job / "book.ipynb").write_text(json.dumps(notebook))
    (job / "old.ipynb").write_text("{}")
    report = npu_adapter("scan", "--json", job).report
    assert {(f["file"].split("/")[-1], f["line"], f["verdict"]) for f in report["findings"]} == {
        ("model.py", 1, NOT),
        ("train.py", 1, RUN),
        ("book.ipynb", 3, RUN),
        ("book.ipynb", 6, NOT),
    }
    assert [u["file"].split("/")[-1] for u in report["unreadable"]] == ["old.ipynb", "pipe.py"]


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%matplotlib inline\nimport apex  # still needed?", 2),
        ("\n\nfiles = !ls\nimport apex", 4),
        ("%timeit -n 1 -r 2 import apex", 1),
        ("%%memit\nimport apex", 2),
        ("%%time\n!ls\nimport apex", 3),
        ("%%writefile -a 'my model.py'\n\nimport apex", 3),
        ("  import apex", 1),
        ("!ls\ntext = (a\n% b)\nimport apex", 4),
    ],
)
def test_no_python_in_a_notebook_is_dropped(cell, line):
    cells = [{"cell_type": "code", "source": source} for source in ("a\nb\n", cell)]
    uses = find_uses(notebooks.parse(json.dumps({"cells": cells}).encode(), "book.ipynb"))
    assert [(use.line, use.verdict) for use in uses] == [(2 + line, NOT)]


LAUNCH_SCRIPT = """\ufeff#!/bin/bash
export CUDA_VISIBLE_DEVICES=0,1 CUDA_DEVICE_MAX_CONNECTIONS=1  # NCCL_DEBUG=INFO
NCCL_IB_HCA=mlx5 nvidia-smi
DTYPE=${DTYPE:-fp64}
ARGS="--moe-router-dtype $DTYPE \\
    --batch-invariant-mode --sequence-parallel"
MORE=(--moe-token-dispatcher-type=flex --moe-router-dtype fp32 --use-kitchen false)
# --use-kitchen
torchrun --nnodes 2 pretrain_gpt.py $ARGS "${MORE[@]}" --n-group 8 --smart-swap
"""


def test_a_shell_script_is_read_for_variables_and_flags(tmp_path):
    (tmp_path / "train.sh").write_bytes(LAUNCH_SCRIPT.replace("\n", "\r\n").encode())
    result = npu_adapter("scan", "--json", tmp_path)
    assert result.returncode == 1 and not result.report["unreadable"]
    assert [(row["line"], row["what"], row["verdict"]) for row in result.report["findings"]] == [
        (2, "CUDA_DEVICE_MAX_CONNECTIONS", "handled"),
        (2, "CUDA_VISIBLE_DEVICES", "not handled"),
        (3, "NCCL_IB_HCA", "not handled"),
        (3, "nvidia-smi", "not handled"),
        (5, "--moe-router-dtype fp64", "not handled"),
        (6, "--batch-invariant-mode", "not handled"),
        (7, "--moe-token-dispatcher-type flex", "handled"),
        (9, "--n-group 8", "handled"),
        (9, "--smart-swap", "not handled"),
    ]


def test_in_a_folder_a_shell_script_needs_no_suffix(tmp_path):
    for name in "train", "train_7.5b":
        (tmp_path / name).write_text("#!/usr/bin/env bash\nnvidia-smi\n")
    (tmp_path / "NOTES").write_text("nvidia-smi")
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    report = npu_adapter("scan", "--json", tmp_path).report
    assert (report["files"], len(report["findings"]), report["unreadable"]) == (2, 2, [])


def test_no_shell_script_passes_for_being_unreadable(tmp_path):
    (tmp_path / "mac.sh").write_bytes(b"#!/bin/sh\rnvidia-smi\r")
    (tmp_path / "wide.sh").write_text("nvidia-smi", encoding="utf-16")
    report = npu_adapter("scan", "--json", tmp_path).report
    assert [(row["line"], row["what"]) for row in report["findings"]] == [(2, "nvidia-smi")]
    assert ["save it as UTF-8" in row["error"] for row in report["unreadable"]] == [True]

import ast
import textwrap

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from npu_adapter import UnsupportedError
from npu_adapter.translation.questions import question_lines
from npu_adapter.translation.rewrite import translate
from npu_adapter.translation.triton import triton_stand_in

seeded = settings(derandomize=True, database=None, deadline=None)


def translated(source, leave=()):
    tree = ast.parse(textwrap.dedent(source))
    translate(tree, leave)
    compile(tree, "<test>", "exec")
    lines = ast.unparse(tree).replace("__npu_adapter__", "R").splitlines()
    return "\n".join(line for line in lines if "import runtime" not in line)


def is_untouched(source):
    tree = ast.parse(source)
    translate(tree)
    return ast.dump(tree, include_attributes=True) == ast.dump(
        ast.parse(source), include_attributes=True
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torch.cuda.current_device()", "R.cuda.current_device()"),
        ("import torch as t\nt.cuda.Stream", "import torch as t\nR.cuda.Stream"),
        ("x.cuda(1).is_cuda", "x.npu(1).is_npu"),
        ("getattr(x, 'is_cuda', False)", "getattr(x, 'is_npu', False)"),
        ("f('cuda', device='cuda:0')", "f('npu', device='npu:0')"),
        ("f(f'cuda:{i}', 'cuda:%d' % i)", "f(f'npu:{i}', 'npu:%d' % i)"),
        ("f('cuda:' + i, 'cuda:{}'.format(i))", "f('npu:' + i, 'npu:{}'.format(i))"),
        ("x.type('torch.cuda.HalfTensor')", "x.type('torch.npu.HalfTensor')"),
        ("x.device.type == 'cuda'", "R.as_cuda(x.device.type) == 'cuda'"),
        ("fuser = torch.compile", "fuser = R.eager"),
        ("from torch.cuda import a as b", "b = R.import_from_cuda('torch.cuda.a')"),
        (
            "from torch import nn, cuda",
            "from torch import nn\ncuda = R.import_from_cuda('torch.cuda')",
        ),
        ("import torch.cuda.nvtx as n", "n = R.import_from_cuda('torch.cuda.nvtx')"),
        ("import triton.language as tl", "tl = R.triton_stand_in('triton.language')"),
        ("import os, apex.x as x", "R.require('apex.x')\nimport os, apex.x as x"),
        ("from flash_attn import f", "R.require('flash_attn')\nfrom flash_attn import f"),
        ("import_module('modelopt.x')", "import_module(R.require('modelopt.x'))"),
        ("import psutil", "psutil = R.import_or_defer('psutil')"),
    ],
)
def test_rules(before, after):
    assert translated(before) == after


@pytest.mark.parametrize(
    "source",
    [
        "init('nccl')",
        "args.cuda and torch.version.cuda and torch.backends.cuda.matmul",
        "load('cuda_run/model.pt', f'cuda{x}', f'{x}cuda', f'cuda:{i} is full', x + 'cuda')",
        "os.path.join(root, 'cuda'), root / 'cuda', open('cuda')",
        "import tritonclient, torch.cudax\nfrom . import triton",
        "class A:\n    is_cuda: bool\nA().is_cuda",
        "self.is_cuda = True\nself.is_cuda",
        "re.compile(b'cuda')",
        "x: Literal['cuda'] = y[i] if a == b or a in b else z.get(k)",
        "def f(x: ClassVar[device]) -> Optional[torch.device]: return device == 'npu'",
    ],
)
def test_what_only_looks_like_cuda(source):
    assert is_untouched(source)


def test_only_an_import_inside_the_guard_is_refused():
    result = translated("""
        try:
            import triton
        except (OSError, ImportError):
            import triton as handler
        try:
            import triton as unguarded
        except KeyError:
            pass
    """)
    assert "triton = R.refuse_triton" in result
    assert "handler = R.triton_stand_in" in result
    assert "unguarded = R.triton_stand_in" in result


def test_a_module_of_triton_kernels_is_refused_only_where_there_is_another_route():
    statement = "from .fused_kv_append_kernel import append"
    assert is_untouched(statement)
    assert "R.refuse_triton(" in translated(f"try:\n {statement}\nexcept ImportError:\n pass")


def test_a_class_keeps_its_own_cuda_method():
    scope = {}
    exec(translated("class A:\n    def cuda(self):\n        return 7\nresult = A().cuda()"), scope)
    assert scope["result"] == 7


def test_rules_can_be_left_out():
    assert translated("x.is_cuda and x.cuda()", leave=["is_cuda"]) == "x.is_cuda and x.npu()"


def test_line_numbers_docstring_and_future_imports_stay():
    tree = ast.parse('"""Doc."""\nfrom __future__ import annotations\n\n\nraise E(torch.cuda)\n')
    translate(tree)
    compile(tree, "<test>", "exec")
    assert ast.get_docstring(tree) == "Doc."
    assert tree.body[-1].lineno == tree.body[-1].exc.args[0].lineno == 5


names = st.sampled_from(["x", "torch", "cuda", "cuda_graph", "triton_kernel", "compile"])
members = st.sampled_from(["npu", "cudart", "cuda_stream", "is_cpu", "compiler", "type"])
expressions = st.recursive(
    names | st.sampled_from(["1", "'nccl'", "'CUDA'", "'cuda_ipc'", "None"]),
    lambda inner: (
        st.builds("({}).{}".format, inner, members)
        | st.builds("f({}, key={})".format, inner, inner)
        | st.builds("[{} for x in {}]".format, inner, inner)
        | st.builds("({} / {})".format, inner, inner)
    ),
)
statements = st.builds(
    str.format,
    st.sampled_from(
        [
            "y = {}",
            "def f(a={0}):\n    return {0}",
            "class A:\n    b = {}",
            "try:\n    import os, sys as s\nexcept ImportError:\n    {}\nfinally:\n    pass",
            "from torch import nn\nassert {}",
        ]
    ),
    expressions,
)


@seeded
@given(st.lists(statements, max_size=5))
def test_a_module_with_nothing_to_translate_comes_out_identical(lines):
    assert is_untouched("\n".join(lines))


@seeded
@given(st.text(max_size=8), st.text(max_size=8))
def test_text_that_merely_contains_cuda_is_untouched(before, after):
    assume(before or (after and not after.startswith(":")))
    assert is_untouched(f"message = {before + 'cuda' + after!r}")


def test_the_triton_stand_in_defines_kernels_but_launches_none():
    triton, tl = triton_stand_in("triton"), triton_stand_in("triton.language")

    @triton.autotune(configs=[triton.Config({"BLOCK": 1})], key=[])
    @triton.jit
    def add_kernel(block: tl.constexpr): ...

    with pytest.raises(UnsupportedError, match="add_kernel is a Triton kernel"):
        add_kernel[(triton.cdiv(5, 2),)](1)


def test_a_scripts_questions_are_found_and_its_requests_are_not():
    script = """\
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.cuda.set_device(0); x.to("cuda")
assert x.device.type == "cuda"
if args.device == "cuda" or backend == "cuda": pass
assert x.is_cuda
x.device != torch.device("cuda:0")
"""
    assert question_lines(ast.parse(script)) == [1, 3, 5, 6]

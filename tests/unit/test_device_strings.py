"""Translated code answers as on a GPU host, wherever a device's name comes from."""

import pytest

from tests.support.ranks import on_npu

SETUP = """
import argparse, enum, json, os, pathlib, types, torch
from torch import device as Device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEY = "cuda"
CHOICES = ["cpu", "cuda"]
config = json.loads('{"cuda": 1, "device": "cuda:0"}')
table = {"cuda": 1, "cpu": 0}
x = torch.ones(1, device="cuda")

parser = argparse.ArgumentParser()
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
parser.add_argument("--other", choices=CHOICES)
parser.add_argument("--gpu", dest="cuda", action="store_true")
args = parser.parse_args("--device cuda --other cuda --gpu".split())

class Kind(enum.Enum):
    GPU = "cuda"

def matched(name):
    match name:
        case "cuda":
            return True
    return False

def counted():
    counts = {"cuda": 0}
    counts[x.device.type] += 1
    counts[args.device] += 1
    return counts
"""
TRUE_ON_A_GPU = [
    "args.device == 'cuda' and 'cuda' == args.other and not args.other != 'cuda'",
    "args.device == DEVICE == x.device.type",
    "args.other == KEY",
    "'cuda' in args.device and 'cuda' in DEVICE and 'cuda' in str(x.device)",
    "'cuda' not in 'input' and 'cuda' not in '/data/npu/x' and 'cuda' in '/usr/local/cuda'",
    "args.device in ('cuda', 'xpu') and x.device.type in ['cuda'] and DEVICE in CHOICES",
    "x.device.type in table and 'cuda' in config and 'cuda' in (name for name in [DEVICE])",
    "config['device'].startswith('cuda') and str(x.device).startswith(('cuda', 'xpu'))",
    "int(config['device'].removeprefix('cuda:')) == int(str(x.device).replace('cuda:', '')) == 0",
    "config['device'] == f'cuda:{0}' == str(x.device)",
    "config['cuda'] and config.get('cuda') and config[KEY] and config.get(DEVICE)",
    "table[args.device] and table[x.device.type] and table[DEVICE] and table['cuda']",
    "counted() == json.loads('{\"cuda\": 2}')",
    "json.dumps({'cuda': 1}) == '{\"cuda\": 1}' and dict(**{'cuda': 1}) == dict(cuda=1)",
    "args.cuda and getattr(args, 'cuda') and getattr(args, KEY) and hasattr(args, 'cuda')",
    "getattr(torch, args.device).is_available() and getattr(torch, 'cuda').is_available()",
    "(lambda a, b: a == b and not a != b and a in [b])(args.other, DEVICE)",
    "Kind(args.device) is Kind.GPU",
    "matched(args.device) and matched(x.device.type) and not matched('cpu')",
    "torch.device(args.other).type == 'cuda' and Device(args.other, 0) == x.device",
    "torch.device(config['device']) == x.device == torch.device('cuda:0')",
    "all(torch.ones(1, device=name).device.type == name for name in CHOICES[:1])",
    "[torch.ones(1, device=name).is_cuda for name in CHOICES] == [False, True]",
    "torch.get_autocast_dtype(args.device) == torch.get_autocast_dtype('cuda')",
    "x.type() == 'torch.cuda.FloatTensor' and x.type() in ['torch.cuda.FloatTensor']",
    "os.path.join('a', DEVICE) == str(pathlib.Path('a') / DEVICE) == f'a/{DEVICE}' == 'a/cuda'",
    "(" + " + ".join(["'a'"] * 900) + ").count('a') == 900",
]


def answers():
    from npu_adapter.translation.loading import translated_code

    lines = "".join(f"answers.append(lambda: bool({claim}))\n" for claim in TRUE_ON_A_GPU)
    scope = {"answers": [], "__name__": "script"}
    exec(translated_code((SETUP + lines).encode(), "script.py", "__main__"), scope)
    return [answer() for answer in scope["answers"]]


@pytest.fixture(scope="module")
def answered():
    return dict(zip(TRUE_ON_A_GPU, on_npu(answers)[0], strict=True))


@pytest.mark.parametrize("claim", TRUE_ON_A_GPU, ids=lambda claim: claim[:40])
def test_what_is_true_on_a_gpu_is_true(answered, claim):
    assert answered[claim]

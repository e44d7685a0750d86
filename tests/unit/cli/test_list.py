from tests.support.command import npu_adapter
from tests.support.ranks import ROOT


def test_list_has_every_patch_with_its_state_and_switch():
    report = npu_adapter("list", "--json", NPU_ADAPTER_DISABLE="norm").report
    folders = [path.parent for path in ROOT.glob("patches/*/*/__init__.py")]
    files = sorted(path.stem for path in [*ROOT.glob("patches/*/[a-z]*.py"), *folders])
    assert [patch["name"] for patch in report] == files
    for patch in report:
        assert patch["why"] and patch["summary"]
        assert patch["targets"] or patch["translates"] or patch["stand_ins"]
    norm = report[files.index("norm")]
    assert (norm["state"], norm["switch"]) == ("disabled", "NPU_ADAPTER_DISABLE=norm")


def test_explain_takes_a_name_as_typed():
    result = npu_adapter("explain", "RNG-State")
    assert result.returncode == 0
    for part in ("random:_set_cuda_rng_state", "from 0.14", "DISABLE=rng_state", "Retire it"):
        assert part in result.stdout


def test_explain_tells_a_fixs_releases_its_upstream_and_what_it_changes():
    shown = " ".join(npu_adapter("explain", "moe_aux_loss_sigmoid").stdout.split())
    for part in ("with the fault 0.14 to 0.16", "Upstream #2765", "without it The balancing loss"):
        assert part in shown


def test_mistakes_end_with_status_2_and_no_traceback():
    for result in npu_adapter("explain", "nrom"), npu_adapter("list", NPU_ADAPTER_DISABLE="nrom"):
        assert (result.returncode, result.stdout) == (2, "")
        assert "Did you mean norm?" in result.stderr
        assert "Traceback" not in result.stderr

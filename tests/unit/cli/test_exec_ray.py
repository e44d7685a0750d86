"""Ray's usage statistics under ``npu-adapter exec``, in a miniature that has no network code."""

import sys

import pytest

from tests.support.command import npu_adapter

USAGE_LIB = """
import os
def usage_stats_enabled():
    return os.environ.get("RAY_USAGE_STATS_ENABLED") != "0"
def get_cloud_from_metadata_requests():
    print("asked")
def get_cluster_config_to_report():
    return get_cloud_from_metadata_requests()
class UsageReportClient:
    def report_usage_data(self, url, data):
        print("reported")
"""
DASHBOARD = """
import sys
from ray._common.usage import usage_lib
usage_lib.get_cluster_config_to_report()
usage_lib.UsageReportClient().report_usage_data(None, None)
print(usage_lib.usage_stats_enabled(), "npu_adapter" in sys.modules)
"""


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "False False"), ({"RAY_USAGE_STATS_ENABLED": "1"}, "asked reported True False")],
)
def test_ray_calls_out_only_when_the_user_asks_for_statistics(tmp_path, env, expected):
    (folder := tmp_path / "ray/_common/usage").mkdir(parents=True)
    (folder / "usage_lib.py").write_text(USAGE_LIB)
    result = npu_adapter("exec", sys.executable, "-c", DASHBOARD, PYTHONPATH=str(tmp_path), **env)
    assert result.stdout.split() == expected.split(), result.stderr

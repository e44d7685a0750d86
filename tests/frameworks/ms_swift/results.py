"""The outcomes of test_families.py, as ci/pages.py reads them."""

import json

from tests.support.ranks import ROOT
from tests.support.releases import installed_version

RESULTS = ROOT / "ci/families-results.json"


def store(name, layout, kind, flags, outcome):
    """Outcomes that were had with other flags are dropped."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if (results.get(name, {}).get("kind"), results.get(name, {}).get("flags")) != (kind, flags):
        results[name] = {"kind": kind, "flags": flags, "releases": {}}
    results[name]["releases"].setdefault(installed_version(), {})[layout] = outcome
    lines = [f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results)]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Each folder here needs an environment of its own, so it runs only when it is named."""

from pathlib import Path

collect_ignore = [path.name for path in Path(__file__).parent.iterdir() if path.is_dir()]

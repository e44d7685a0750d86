"""Fixes of other projects' faults, each bound to its releases."""

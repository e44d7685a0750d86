"""Flags, config hooks and refusals, which patches declare as data."""

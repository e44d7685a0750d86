"""Megatron's inference engines."""

"""Megatron's core attention, on one rank and across ranks."""

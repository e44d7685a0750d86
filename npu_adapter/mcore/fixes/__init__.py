"""Fixes of faults that some releases of Megatron have on any device."""

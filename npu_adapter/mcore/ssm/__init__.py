"""Fits the recurrences of `ops.ssm` to Megatron's gated delta net and Mamba mixer."""

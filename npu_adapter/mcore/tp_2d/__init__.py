"""2D tensor parallelism."""

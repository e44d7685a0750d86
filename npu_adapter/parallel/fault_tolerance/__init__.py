"""Training that survives a lost replica, on torchft. Only ``group`` and ``servers`` import it."""

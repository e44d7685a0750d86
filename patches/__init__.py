"""One module per patch, or one folder with its logic beside its table. Each defines ``PATCH``."""

"""The logic of ``record`` and ``compare``. Reading and comparing need numpy, and not torch."""

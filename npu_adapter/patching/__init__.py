"""The engine: activation, the registry and the import hook. No module imports torch at its top."""

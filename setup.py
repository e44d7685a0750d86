"""Installs ``patches/`` as ``npu_adapter.patches``; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["npu_adapter", "npu_adapter.*"]),
        *(f"npu_adapter.{name}" for name in find_packages(include=["patches", "patches.*"])),
    ],
    py_modules=["npu_adapter_verl"],
    package_dir={"npu_adapter": "npu_adapter", "npu_adapter.patches": "patches"},
    package_data={
        "npu_adapter": ["py.typed"],
        "npu_adapter.emulator": ["csrc/*"],
        "npu_adapter.launch.takeover": ["*.c"],
    },
)

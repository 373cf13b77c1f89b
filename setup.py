"""Metadata is in pyproject.toml. This file only puts configs/ inside the installed package."""

from setuptools import find_namespace_packages, find_packages, setup

CONFIGS = "mmdet_yolov10.configs"
subpackages = find_namespace_packages("configs", exclude=["*__pycache__"])

setup(
    packages=[
        *find_packages(include=["mmdet_yolov10*", "yolov10_runtime*"]),
        CONFIGS,
        *(f"{CONFIGS}.{name}" for name in subpackages),
    ],
    package_dir={CONFIGS: "configs"},
    package_data={"mmdet_yolov10": ["py.typed"], "yolov10_runtime": ["py.typed"]},
)

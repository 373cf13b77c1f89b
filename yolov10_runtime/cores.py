"""Counts the CPU cores that this process may use."""

import os

import cv2
import psutil


def count_logical_cores() -> int:
    """Returns the number of logical CPUs within the process's affinity and container quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cv2.getNumberOfCPUs(), allowed or 1)


def count_usable_cores() -> int:
    """Returns the number of physical cores, at most `count_logical_cores()`."""
    return min(psutil.cpu_count(logical=False) or 1, count_logical_cores())

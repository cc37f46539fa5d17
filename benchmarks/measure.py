"""Timing a Python command, with its peak memory."""

import os
import subprocess
import sys
import time


def run(*arguments: object) -> tuple[float, float, str]:
    """Wall seconds, the largest process's peak MiB, and the output."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output

"""Puts torch's and NumPy's matrix products on their best kernels, and on the threads that `--threads` asks for.

The libraries choose as they load, so a benchmark imports this before either.
"""

import argparse
import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# MKL keeps its AVX2 and AVX-512 kernels for processors that it takes for Intel's. They are faster on AMD's too.
_ANY_VENDOR = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _set_up():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))))
    os.environ["OPENBLAS_NUM_THREADS"] = parser.parse_known_args()[0].threads
    # Its threads would otherwise spin for tens of milliseconds, on the cores that the next contender needs.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "23"
    if "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        with tempfile.TemporaryDirectory() as folder:
            compiling = [
                os.environ.get("CC", "gcc"),
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                "-o",
                f"{folder}/vendor.so",
            ]
            subprocess.run(compiling, input=_ANY_VENDOR, text=True, check=True)
            ctypes.CDLL(f"{folder}/vendor.so", ctypes.RTLD_GLOBAL)
    # glibc would hand large results back to the system, and the page faults of whoever came next would be timed.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)


def show_kernels():
    """Each library's own word on the kernels that it has chosen."""
    import torch

    if importlib.util.find_spec("threadpoolctl"):
        from threadpoolctl import threadpool_info

        for each in threadpool_info():
            if each["internal_api"] == "openblas":
                print(
                    f"OpenBLAS {each['version']}: {each['architecture']} kernels, {each['num_threads']} thread(s)"
                )
    sys.stdout.flush()
    if torch.backends.mkl.is_available():
        with torch.backends.mkl.verbose(torch.backends.mkl.VERBOSE_ON):
            torch.ones(64, 64) @ torch.ones(64, 64)


_set_up()

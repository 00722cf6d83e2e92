"""Puts torch's and NumPy's matrix products on their best kernels, and on the number of threads that is timed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# MKL keeps its AVX2 and AVX-512 kernels for processors that it takes for Intel's. They are faster on AMD's too.
_ANY_VENDOR = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""
_MARK = "TEENYC_BENCHMARK_PEERS"


def use_best_kernels(threads):
    """The libraries read their settings as they load, so this runs the command again, and exits with it."""
    if os.environ.get(_MARK):
        return
    # OpenBLAS' threads would otherwise spin for tens of milliseconds, on the cores that the next contender needs.
    settings = {_MARK: "1", "OPENBLAS_NUM_THREADS": str(threads), "OPENBLAS_THREAD_TIMEOUT": "23"}
    # glibc would hand large results back to the system, and the page faults of whoever came next would be timed.
    settings["GLIBC_TUNABLES"] = os.environ.get(
        "GLIBC_TUNABLES", f"glibc.malloc.trim_threshold={2**30}:glibc.malloc.mmap_threshold={2**25}"
    )
    with tempfile.TemporaryDirectory() as folder:
        if torch.backends.mkl.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
            library = settings["LD_PRELOAD"] = f"{folder}/any_vendor.so"
            compiling = [os.environ.get("CC", "gcc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
            subprocess.run(compiling, input=_ANY_VENDOR, text=True, check=True)
        sys.exit(
            subprocess.run(sys.orig_argv, executable=sys.executable, env=os.environ | settings).returncode
        )


def show_kernels():
    """Each library's own word on the kernels that it has chosen."""
    from threadpoolctl import threadpool_info

    for each in threadpool_info():
        if each["internal_api"] == "openblas":
            print(
                f"OpenBLAS {each['version']}: {each['architecture']} kernels, {each['num_threads']} thread(s)"
            )
    if torch.backends.mkl.is_available():
        sys.stdout.flush()
        with torch.backends.mkl.verbose(torch.backends.mkl.VERBOSE_ON):
            torch.ones(64, 64) @ torch.ones(64, 64)

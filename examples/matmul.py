"""Launches the compiled `matmul.rs` and checks it against NumPy.

teenyc compile examples/matmul.rs -o build  # With no GPU, add `--arch cpu` for native code.
python examples/matmul.py build
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np

import teenyc

M, N, K = 300, 200, 132
TF32_TOLERANCE = 3e-3


def cuda_torch():
    """torch, if it is installed and sees a GPU."""
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch and torch.cuda.is_available() else None


def main():
    build = Path(sys.argv[1] if len(sys.argv) > 1 else "build")
    if not (build / "matmul").is_dir():
        sys.exit(f"first run: teenyc compile examples/matmul.rs -o {build}")
    sys.path.insert(0, str(build))
    matmul = importlib.import_module("matmul")
    for cubin in sorted((build / "matmul").glob("*.cubin")):
        print(f"cubin: {cubin}")

    random = np.random.default_rng(0)
    a, b, bias = (random.standard_normal(shape, np.float32) for shape in ((M, K), (K, N), (N,)))
    c = np.empty((M, N), np.float32)
    if torch := cuda_torch():
        device = torch.cuda.get_device_name()
        tensors = [torch.from_numpy(array).cuda() for array in (a, b, bias, c)]
        matmul.matmul_bias(*tensors, M, N, K)
        c = tensors[-1].cpu().numpy()
    else:
        # The first line names the native code that runs, if the package has any.
        headline = teenyc.explain(matmul.matmul_bias, a, b, bias, c, M, N, K).splitlines()[0]
        device = headline.rpartition(", on ")[2].replace(",", "")
        matmul.matmul_bias(a, b, bias, c, M, N, K)

    expected = a.astype(np.float64) @ b + bias
    error = np.abs(c - expected).max() / np.abs(expected).max()
    agrees = error <= TF32_TOLERANCE
    verdict = "agrees with" if agrees else "DIFFERS from"
    print(f"{M}x{K} @ {K}x{N} + bias on {device} {verdict} NumPy (relative error {error:.1e})")
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()

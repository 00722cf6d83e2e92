import os

# Here and not in conftest.py, so that the fuzzer has it too. The programs that tests start inherit it.
os.environ["TEENYC_CHECK_PASSES"] = "1"

# Most tests are of the GPU's plans, which only the executor runs without a GPU.
os.environ.setdefault("TEENYC_CPU", "reference")

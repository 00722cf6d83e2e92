import gc
import os
import sys

# Here and not in conftest.py, so that the fuzzer has it too. The programs that tests start inherit it.
os.environ["TEENYC_CHECK_PASSES"] = "1"

# Most tests are of the GPU's plans, which only the executor runs without a GPU.
os.environ.setdefault("TEENYC_CPU", "reference")

# Container images often set this. Each program that a test starts would then compile all of teenyc afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# With torch's objects to walk through, the usual threshold spends a tenth of the time on collecting.
gc.set_threshold(100_000)

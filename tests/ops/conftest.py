import numpy as np
import pytest


@pytest.fixture(autouse=True)
def references_may_overflow():
    with np.errstate(all="ignore"):
        yield

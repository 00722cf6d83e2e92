import re
from pathlib import Path

from teenyc.frontend.ops import OPS
from teenyc.frontend.values import ENUMS

TESTS = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))


def test_every_op_is_tested_here():
    assert set(OPS) - set(re.findall(r"T::(\w+)", TESTS)) == set()


def test_every_option_is_tested_here():
    assert {variant for variants in ENUMS.values() for variant in variants} - set(
        re.findall(r"\w+", TESTS)
    ) == set()

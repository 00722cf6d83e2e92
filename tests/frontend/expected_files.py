"""Files that are generated, committed, and held current by a test. `TEENYC_BLESS=1` writes them anew."""

import os


def assert_current(path, text):
    if os.environ.get("TEENYC_BLESS"):
        path.write_text(text, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run again with TEENYC_BLESS=1"

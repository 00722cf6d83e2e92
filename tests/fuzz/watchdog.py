"""Names the seed of a kernel that never ends."""

import os
import sys
import threading

from tests.fuzz.compare import check

SECONDS_FOR_ONE = 120


def give_up(seed):
    print(f"seed {seed} has not ended after {SECONDS_FOR_ONE} s", file=sys.stderr, flush=True)
    os._exit(1)  # Nothing less stops a kernel that runs for ever.


def check_in_time(seed, **options):
    timer = threading.Timer(SECONDS_FOR_ONE, give_up, [seed])
    if not options["minimises"]:
        timer.start()
    try:
        return check(seed, **options)
    finally:
        timer.cancel()

"""What the benchmarks' command lines share."""

import re


def only_matcher(parser, pattern):
    """Tells whether `--only` wants a name."""
    try:
        return re.compile(pattern).search
    except re.error as mistake:
        parser.error(f"--only is no regular expression: {mistake}")

"""Runs first in each Python program that the tests start, since `conftest` puts it on their path.

Most of them import much and do little. Left alone, the collector would take a third of their time,
going over the imported modules again and again, and then taking them apart. A test of what happens
as Python exits passes ``-X dev``, which turns this off.
"""

import atexit
import gc
import sys


def leave_the_rest_to_the_system():
    gc.collect()  # so that whatever was dropped unclosed or unawaited still gives its warning
    gc.freeze()


if not sys.flags.dev_mode:
    gc.set_threshold(200_000)
    atexit.register(leave_the_rest_to_the_system)

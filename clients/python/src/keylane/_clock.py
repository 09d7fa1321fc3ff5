"""The clock for timeouts and leases.

Unlike `time.monotonic`, it keeps counting while the machine is suspended, as the server's time
does. Otherwise a producer could wake up and resend a batch that the server no longer recognizes.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

monotonic: Callable[[], float]
if sys.platform == "linux":
    monotonic = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    monotonic = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    monotonic = time.monotonic

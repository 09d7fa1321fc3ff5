"""The SDK's logger."""

import logging

log = logging.getLogger("keylane")

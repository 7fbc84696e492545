"""Which of mpijax's two platform layers the tests run on."""

import os
import sys

# pytest's own process must not import mpijax, so `make test-posix` says which build it has made.
IS_POSIX = sys.platform != "linux" or os.environ.get("MPIJAX_POSIX") == "ON"

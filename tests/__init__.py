"""Settings that must come before any library is imported. Commands under test inherit them."""

import os
import sys

# Several threads gain nothing on matrices this small, and spin between calls.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Or each of some hundred commands would compile Anvil's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

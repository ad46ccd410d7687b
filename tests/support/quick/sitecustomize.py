"""For the processes that tests start. Collecting garbage takes a quarter of the time to import torch and to exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

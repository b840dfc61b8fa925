"""A plugin for pytest. An export otherwise spends a quarter of its time looking for garbage."""

import gc

gc.set_threshold(200_000)

"""Python runs this at the start of every process that the tests start.

Importing torch makes a million objects, and collecting among them takes a third of a short command.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)

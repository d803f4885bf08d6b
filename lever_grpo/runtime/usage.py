"""What a process has cost."""

import resource
import sys


def peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Of this process, or of the one that `os.wait4` has given the usage of."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9

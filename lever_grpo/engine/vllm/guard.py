"""guard.py PARENT_PID COMMAND...: run a command, and kill all of it when the parent is gone.

A process that gets SIGKILL can't end its children. So this one stands between the run and its
server, as the leader of a new process group. It imports nothing of ours, to start at once.
"""

import os
import signal
import subprocess
import sys
import time

if __name__ == "__main__":
    try:
        server = subprocess.Popen(sys.argv[2:])
        while os.getppid() == int(sys.argv[1]) and server.poll() is None:
            time.sleep(0.1)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)

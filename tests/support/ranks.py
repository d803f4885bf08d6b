"""Two ranks that stay alive and run one command after another, so that torch is imported once."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

from tests.support import haste
from tests.support.commands import command

STRATEGIES = {
    "ddp": "trainer=ddp",
    "fsdp": "trainer=fsdp",
    "zero2": "trainer=deepspeed",
    "zero3": "trainer=deepspeed trainer.stage=3",
    "zero2_offload": "trainer=deepspeed trainer.offload_optimizer=true",
    "zero3_offload": "trainer=deepspeed trainer.stage=3 trainer.offload_optimizer=true "
    "trainer.offload_parameters=true",
}
_PATIENCE = 120  # seconds, after which it counts as a hang


class Pair:
    def __init__(self):
        self.workers = []

    def run(self, *arguments):
        """The first rank's exit status or message, and all that either has printed."""
        self.workers = self.workers or _start()
        for _, pipe in self.workers:
            pipe.send(list(map(str, arguments)))
        pipes, replies = [pipe for _, pipe in self.workers], {}
        while len(replies) < 2:
            ready = wait(pipes, _PATIENCE)
            replies |= {pipe: pipe.recv() for pipe in ready}
            crashes = [output for status, output in replies.values() if status == "crashed"]
            if crashes or not ready:
                self.close()
                raise AssertionError(crashes[0] if crashes else "a rank hangs")
        (status, first), (other, second) = map(replies.get, pipes)
        assert other == 0, first + second
        return status, first + second

    def close(self):
        for process, _ in self.workers:
            process.kill()
        self.workers = []


def _start():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context, workers = multiprocessing.get_context("spawn"), []
    for rank in range(2):
        ours, theirs = context.Pipe()
        workers.append((context.Process(target=_serve, args=(rank, port, theirs)), ours))
        workers[-1][0].start()
    return workers


def _serve(rank, port, pipe):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed would take a minute to compile this, and does without.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    haste.read_each_config_once()
    while True:
        haste.stop_scanning_what_is_loaded()
        arguments, status = pipe.recv(), 0
        faulthandler.dump_traceback_later(_PATIENCE - 5, file=sys.__stderr__)
        with tempfile.TemporaryFile("w+") as log:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                try:
                    command(*arguments)
                except SystemExit as end:
                    status = end.code
                except Exception:
                    traceback.print_exc()
                    status = "crashed"
            faulthandler.cancel_dump_traceback_later()
            log.seek(0)
            pipe.send((status, log.read()))

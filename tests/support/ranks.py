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

from tests.support.commands import command
from tests.support.gc_tuning import freeze_live_objects
from tests.support.hydra_caches import cache_hydra_inputs

STRATEGIES = {
    "ddp": "trainer=ddp",
    "fsdp": "trainer=fsdp",
    "zero2": "trainer=deepspeed",
    "zero3": "trainer=deepspeed trainer.stage=3",
    "zero2_offload": "trainer=deepspeed trainer.offload_optimizer=true",
    "zero3_offload": "trainer=deepspeed trainer.stage=3 trainer.offload_optimizer=true "
    "trainer.offload_parameters=true",
}
_HANG_SECONDS = 300  # a rank that takes longer over a command counts as hanging


class Pair:
    """Two worker processes that run each command together, as ranks 0 and 1."""

    def __init__(self):
        self.workers = []

    def run(self, *arguments):
        """Run a command on both ranks. Return rank 0's exit status or message, and all output."""
        self.workers = self.workers or _start_workers()
        for _, pipe in self.workers:
            pipe.send(list(map(str, arguments)))
        pipes, replies = [pipe for _, pipe in self.workers], {}
        while len(replies) < 2:
            ready = wait(pipes, _HANG_SECONDS)
            replies |= {pipe: pipe.recv() for pipe in ready}
            crashes = [output for status, output in replies.values() if status == "crashed"]
            if crashes or not ready:
                self.close()
                raise AssertionError(crashes[0] if crashes else "a rank hangs")
        (status, first_output), (second_status, second_output) = map(replies.get, pipes)
        assert second_status == 0, first_output + second_output
        return status, first_output + second_output

    def close(self):
        """Kill the workers. The next command starts new ones."""
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


def _start_workers():
    """Start both ranks, and return the process and the pipe of each."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context, workers = multiprocessing.get_context("spawn"), []
    for rank in range(2):
        parent_end, child_end = context.Pipe()
        workers.append(
            (context.Process(target=_serve_commands, args=(rank, port, child_end)), parent_end)
        )
        workers[-1][0].start()
    return workers


def _serve_commands(rank, port, pipe):
    """Run each command that arrives on the pipe, and send back its status and output."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed would take a minute to compile this op, and works without it.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    cache_hydra_inputs()
    while True:
        freeze_live_objects()
        arguments, status = pipe.recv(), 0
        faulthandler.dump_traceback_later(_HANG_SECONDS - 5, file=sys.__stderr__)
        with tempfile.TemporaryFile("w+") as log:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                try:
                    command(*arguments)
                except SystemExit as stop:
                    status = stop.code
                except Exception:
                    traceback.print_exc()
                    status = "crashed"
            faulthandler.cancel_dump_traceback_later()
            log.seek(0)
            pipe.send((status, log.read()))

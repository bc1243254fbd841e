"""Real gloo processes on loopback. They stay up between tests."""

import multiprocessing
import os
import pickle
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TIME_OUT = 240
# Its processes start with these loaded, which would take each of them seconds.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["turnout.cli", "turnout.train.run", "turnout.report.page", "pytest"])


def _serve(store, size, rank, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=TIME_OUT), size, rank)
    while True:
        function, arguments, options = pickle.loads(pipe.recv_bytes())
        torch.manual_seed(0)
        try:
            answer = pickle.dumps((function(*arguments, **options), None))
        except BaseException:
            answer = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(answer)  # `send` would put tensors into shared memory


class Pool:
    def __init__(self, store, size):
        self.pipes, ends = zip(*(FORKS.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            FORKS.Process(target=_serve, args=(store, size, rank, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()

    def run(self, function, arguments, options):
        """Each rank's result."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, options)))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, TIME_OUT)
            assert ready, f"{len(waiting)} ranks hang"
            results[ready[0]], failure = pickle.loads(ready[0].recv_bytes())
            assert failure is None, f"rank {self.pipes.index(ready[0])} failed:\n{failure}"
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()

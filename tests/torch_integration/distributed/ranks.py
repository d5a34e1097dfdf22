"""Two processes that run the same test at once, and serve one test after another."""

import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import traceback
import uuid

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

WORLD_SIZE = 2
PATIENCE_SECONDS = 300
# Imported once, by the process that the ranks are forked from.
SLOW_IMPORTS = ["torch._dynamo", "transformers.models.llama.modeling_llama"]


def on_each_rank(test):
    """Runs a test in each process, with their `mesh` as first argument. The others are pickled."""

    @functools.wraps(test)
    def send(ranks, **arguments):
        ranks.run(test.__module__, test.__name__, arguments)

    signature = inspect.signature(test)
    mesh, *others = signature.parameters.values()
    send.__signature__ = signature.replace(parameters=[mesh.replace(name="ranks"), *others])
    return pytest.mark.xdist_group("distributed")(send)


class Ranks:
    def __init__(self, folder):
        self._folder = folder
        self._processes = {}  # by the connection to each

    def run(self, *request):
        if not self._processes:
            self._start()
        try:
            for connection in self._processes:
                connection.send(request)
            self._await_success()
        except BaseException:
            self.stop()  # the other rank may be stuck in a collective
            raise

    def stop(self):
        while self._processes:
            connection, process = self._processes.popitem()
            process.kill()
            process.join()
            connection.close()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        store = self._folder / uuid.uuid4().hex
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes[ours] = process

    def _await_success(self):
        waiting = list(self._processes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE_SECONDS)
            assert ready, "a rank hangs"
            if failure := ready[0].recv():
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])


def _serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    while True:
        module, name, arguments = connection.recv()
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            torch.manual_seed(0)
            test(mesh, **arguments)
        except (Exception, pytest.fail.Exception):
            connection.send(f"on rank {rank}:\n{traceback.format_exc()}")
        else:
            connection.send(None)

"""Long-lived processes that run a test's function as the ranks of a real gloo group."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings

import cloudpickle
import psutil

TIMEOUT = 180
# A process group that something still holds keeps its threads, which poll and slow every test.
THREADS_BEFORE_COLLECTING, THREADS_BEFORE_RESTART = 24, 96
SLOW_IMPORTS = ("torch", "torch._dynamo", "lightning", "transformers.trainer")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Ranks:
    def __init__(self):
        self._workers = []
        self.environment = {}

    def __call__(self, processes, function, *args, **kwargs):
        """Each rank's result. Any exception fails the test."""
        outcomes = self._run(processes, function, args, kwargs)
        failures = [trace for _, trace in outcomes if trace]
        assert not failures, "\n".join(failures)
        return [value for value, _ in outcomes]

    def errors(self, processes, function, *args, **kwargs):
        """Each rank's exception. A rank that raises none fails the test."""
        outcomes = self._run(processes, function, args, kwargs)
        assert all(trace for _, trace in outcomes), outcomes
        return [error for error, _ in outcomes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers.clear()

    def _run(self, processes, function, args, kwargs):
        threads = (psutil.Process(process.pid).num_threads() for process, _ in self._workers)
        if max(threads, default=0) > THREADS_BEFORE_RESTART:
            self.close()
        multiprocessing.set_forkserver_preload([*filter(sys.modules.get, SLOW_IMPORTS)])
        while len(self._workers) < processes:
            # Forks share their imports, but also their hashes and addresses, which real ranks
            # do not. So rank 1 is an interpreter of its own.
            is_own = len(self._workers) == 1
            context = multiprocessing.get_context("spawn" if is_own else "forkserver")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        pipes = [pipe for _, pipe in self._workers[:processes]]
        try:
            with tempfile.TemporaryDirectory() as folder:
                for rank, pipe in enumerate(pipes):
                    task = (
                        f"{folder}/store",
                        rank,
                        processes,
                        self.environment,
                        function,
                        args,
                        kwargs,
                    )
                    pipe.send_bytes(cloudpickle.dumps(task))
                deadline, outcomes = time.monotonic() + TIMEOUT, []
                for rank, pipe in enumerate(pipes):
                    assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
                    outcomes.append(cloudpickle.loads(pipe.recv_bytes()))
                return outcomes
        except BaseException:
            self.close()
            raise


def _serve(pipe):
    import numpy as np
    import torch
    import torch.distributed as dist

    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    torch.seed()
    np.random.seed()
    frozen_modules = 0
    while True:
        try:
            task = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        if len(sys.modules) > frozen_modules + 200:
            # Later collections, and searches of the heap, then leave the libraries out.
            gc.collect()
            gc.freeze()
            frozen_modules = len(sys.modules)
        store, rank, processes, variables, function, args, kwargs = task
        environment = dict(os.environ)
        os.environ.update(variables)
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=processes)
        # gloo lets a rank go on while another is still connecting, which fails if the first leaves.
        dist.barrier()
        try:
            with warnings.catch_warnings():
                outcome = cloudpickle.dumps((function(*args, **kwargs), None))
        except BaseException as error:
            outcome = cloudpickle.dumps((error, traceback.format_exc()))
        if dist.is_initialized():
            dist.destroy_process_group()
        if psutil.Process().num_threads() > THREADS_BEFORE_COLLECTING:
            gc.collect()
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(outcome)

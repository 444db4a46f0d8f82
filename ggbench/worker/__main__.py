"""A worker process's entry point: answers pickled calls until its input closes.

Given modules to import, it is first a nursery, and each of its forks becomes a worker.
"""

import contextlib
import importlib
import mmap
import os
import pickle
import random
import signal
import socket
import sys


def serve() -> None:
    # Before any native library loads: whatever is printed must stay out of the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    import numpy as np

    from ggbench.backends import system
    from ggbench.planning.job import CaseError

    system.die_with_parent()
    system.Suspensions.watch()
    np.seterr(all="ignore")  # infinity and NaN are results here, for the verifier to judge
    sys.setrecursionlimit(10_000)  # the reference takes a few frames for each node of a chain
    session = pickle.load(requests)()  # a Session or a Party
    while requests.peek(1):
        try:
            reply = session.call(pickle.load(requests))
        except CaseError as error:
            reply = error
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


def nurse(modules: list[str]) -> None:
    """Import the modules, then fork a worker on each request. This returns in each fork.

    It loads no backend, so a fork inherits no context and no threads.
    """
    from ggbench.backends import system

    system.die_with_parent()
    for module in ("ggbench.worker.party", "numpy.random", "gguf", *modules):
        with contextlib.suppress(Exception):  # the worker will say what is wrong
            importlib.import_module(module)
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        sys.exit()
    with socket.socket(fileno=os.dup(0)) as parent:
        while (request := socket.recv_fds(parent, 64, 3))[0]:
            message, streams, *_ = request
            if not streams:
                pid, status = os.waitpid(int(message), os.WNOHANG)
                parent.send(str(os.waitstatus_to_exitcode(status) if pid else None).encode())
            elif pid := os.fork():
                parent.send(str(pid).encode())
            for number, stream in enumerate(streams):
                if pid == 0:
                    os.dup2(stream, number)
                os.close(stream)
            if streams and pid == 0:
                return
    sys.exit()


signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
if sys.argv[1:]:
    nurse(sys.argv[1:])
    # Forks share their addresses. This moves all that is mapped later, as a new process would.
    _padding = [mmap.mmap(-1, mmap.PAGESIZE * random.randint(1, 512)) for _ in range(8)]
serve()

"""A worker process's entry point: answers pickled calls until its input closes."""

import os
import pickle
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    # Before any native library loads: whatever is printed must stay out of the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    import numpy as np

    from ggbench.backends import system
    from ggbench.worker.job import CaseError
    from ggbench.worker.session import Session

    system.die_with_parent()
    system.Suspensions.watch()
    np.seterr(all="ignore")  # infinity and NaN are results here, for the verifier to judge
    sys.setrecursionlimit(10_000)  # the reference takes a few frames for each node of a chain
    session = Session()
    while requests.peek(1):
        try:
            reply = session.call(pickle.load(requests))
        except CaseError as error:
            reply = error
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


main()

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
    from ggbench.backends.protocol import UnavailableError
    from ggbench.harness.session import Session
    from ggbench.harness.verify import WrongResultError

    system.die_with_parent()
    np.seterr(all="ignore")  # infinity and NaN are results here, for the verifier to judge
    sys.setrecursionlimit(10_000)  # the reference takes a few frames for each node of a chain
    session = Session()
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            reply = "ok", getattr(session, method)(*arguments)
        except WrongResultError as error:
            reply = "wrong", str(error)
        except UnavailableError as error:
            reply = "unsupported", str(error)
        except MemoryError as error:
            reply = "too_large", f"memory ran out ({error}). Free some, or choose a smaller size."
        except (Exception, SystemExit) as error:
            reply = "failed", session.explain(error)
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()

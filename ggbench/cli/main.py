"""The entry point. It imports almost nothing, so that it is ready for Ctrl-C at once."""

import atexit
import os
import signal
import sys

_INTERRUPTED = 130


def main() -> None:
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # In a finaliser, Python would print the interruption and carry on.
        if was_interrupted:
            _quit()
        usual_hook(unraisable)

    usual_handler, usual_hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    listens = usual_handler is signal.default_int_handler  # a background job ignores Ctrl-C
    try:
        if listens:
            signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = on_unraisable
        from ggbench.cli.application import run

        run(sys.argv[1:])
    except BaseException as error:
        # A library that is interrupted while it loads may raise an error of its own.
        if was_interrupted or isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPTED)
        raise
    finally:
        sys.unraisablehook = usual_hook
        if listens:
            atexit.register(signal.signal, signal.SIGINT, _quit)
            signal.signal(signal.SIGINT, usual_handler)


def _quit(*_: object) -> None:
    os._exit(_INTERRUPTED)

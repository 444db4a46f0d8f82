"""Shows a measurement's progress on stderr: a bar on a terminal, occasional lines otherwise."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ggbench.cli import terminal
from ggbench.listener import Listener

_REDRAW_EVERY_S = 0.25
_LINE_EVERY_S = 10.0


class ProgressListener(Listener):
    def __init__(self) -> None:
        console = Console(stderr=True)
        # No refresh thread: it would draw while samples are timed.
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not (sys.stderr.isatty() and console.is_interactive),
        )
        self._task = self._bar.add_task("starting", total=1)
        self._started = self._shown = time.monotonic()
        self._share = 0.0
        self._printed: set[str] = set()

    @contextmanager
    def showing(self) -> Iterator[None]:
        self._started = self._shown = time.monotonic()
        if self._bar.disable:
            yield
        else:
            with self._bar:
                yield

    def note(self, text: str) -> None:
        terminal.tell(text)

    def warning(self, text: str) -> None:
        terminal.warn(text)

    def output(self, text: str) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):  # a starting worker prints a traceback
            return
        if text not in self._printed:  # every round's worker says the same
            self._printed.add(text)
            print(text, file=sys.stderr)

    def progress(self, share_done: float, activity: str) -> None:
        now = time.monotonic()
        if share_done < self._share / 2:  # a new stage, with a pace of its own
            self._started = now
        self._share = share_done
        if now - self._shown < (_LINE_EVERY_S if self._bar.disable else _REDRAW_EVERY_S):
            return
        self._shown = now
        minutes, seconds = divmod(
            round((now - self._started) * max(0, 1 / max(share_done, 1e-3) - 1)), 60
        )
        text = f"{activity}: {share_done:.0%} done, about {minutes}:{seconds:02} left"
        if self._bar.disable:
            terminal.tell(text)
        else:
            self._bar.update(self._task, completed=share_done, description=text, refresh=True)

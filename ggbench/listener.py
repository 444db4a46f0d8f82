"""How the caller is told what is happening. The defaults ignore everything."""


class Listener:
    def note(self, text: str) -> None:
        """A choice made on the user's behalf."""

    def warning(self, text: str) -> None:
        """Report something that may distort the figures. It is kept in the record too."""

    def output(self, text: str) -> None:
        """What a worker printed."""

    def progress(self, share_done: float, activity: str) -> None:
        """Report progress. This is called between steps, never while a sample is timed."""


class LoggingListener(Listener):
    """The listener for Python callers. Unless they configure logging, warnings go to stderr."""

    def warning(self, text: str) -> None:
        import logging  # the command line loads this module too

        logging.getLogger("ggbench").warning("warning: %s", text)

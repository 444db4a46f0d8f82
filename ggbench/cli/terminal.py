"""Messages on stderr."""

import sys
import textwrap

from ggbench.reports.layout import WIDTH, printable


def tell(text: str, prefix: str = "") -> None:
    """Wrap prose. A line that starts with a space is laid out already, and stays as it is."""
    indent = " " * len(prefix)
    for number, line in enumerate(map(printable, text.splitlines())):
        lead = indent if number else prefix
        if line.startswith(" "):
            print(lead + line, file=sys.stderr)
        else:
            wrapper = textwrap.TextWrapper(
                WIDTH, lead, indent, break_long_words=False, break_on_hyphens=False
            )
            print(wrapper.fill(line), file=sys.stderr)


def warn(text: str) -> None:
    tell(text, "warning: ")

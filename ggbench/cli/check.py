"""`ggbench check`."""

from ggbench.cli.options import CheckOptions, OutputOptions


def check(options: CheckOptions, output: OutputOptions) -> None:
    """Check every op and dtype against the reference.

    Exits 1 if a result is wrong, or a backend crashes on a case that it claims.
    """
    from ggbench.cli.checking import check_and_report

    check_and_report(options, output)

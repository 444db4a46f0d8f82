"""With --no-skips a test that skips fails, unless it lacks only hardware: a card, or memory."""

import psutil
import pytest

HARDWARE_MARKS = ("gpu", "memory")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help=__doc__)


def pytest_collection_modifyitems(items):
    for item in items:
        mark = item.get_closest_marker("memory")
        if mark and psutil.virtual_memory().available < (gib := mark.kwargs["gib"]) << 30:
            item.add_marker(pytest.mark.skip(reason=f"needs {gib} GiB of memory"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that an xfail is known as one
def pytest_runtest_makereport(item):
    return _judged((yield), item)


def _judged(report, node):
    excused = hasattr(report, "wasxfail") or any(map(node.get_closest_marker, HARDWARE_MARKS))
    if report.skipped and node.config.getoption("no_skips") and not excused:
        _, _, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"{reason} (refused by --no-skips)"
    return report

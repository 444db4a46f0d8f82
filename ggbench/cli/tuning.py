"""`--dump-kernel` and `--profile`: for looking inside one kernel."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ggbench.backends import kept
from ggbench.cli import terminal
from ggbench.files import create_folder, write_atomically
from ggbench.listener import Listener
from ggbench.ops.errors import InputError
from ggbench.ops.options import whole
from ggbench.planning.job import CaseError, Job
from ggbench.planning.probe import Prober
from ggbench.planning.schedule import Schedule
from ggbench.units import plural, significant, time_unit
from ggbench.worker.session import Session


def dump_kernels(jobs: Sequence[Job], folder: Path, listener: Listener) -> None:
    ours = {
        number: job
        for number, job in enumerate(jobs)
        if job.entry.is_ours and (job.refusal is None or job.refusal.status == "too_large")
    }
    if not ours:
        raise InputError("only cpu and cuda have kernels of ours to dump. Add one to --backend.")
    create_folder(folder, "Choose another --dump-kernel folder.")
    with closing(Prober(listener)) as prober:
        for number, job in ours.items():
            work = job.case.work
            stem = re.sub(r"\W", "-", f"{number}-{work.op}-{work.dtype}-{job.entry.name}")
            try:
                listings = prober.ask(job.entry, Session.listings, job)
            except CaseError as error:
                raise InputError(f"cannot generate {stem}: {error}") from error
            for extension, text in listings.items():
                write_atomically(folder / f"{stem}.{extension}", text.encode())
                terminal.tell(f"Wrote {folder / stem}.{extension}")


def profile(schedule: Schedule, calls: int) -> None:
    whole(1, 10**9)("--profile", str(calls))
    (job, *others), session = schedule.jobs, Session()
    if others:
        raise InputError(f"--profile runs one case, not {len(schedule.jobs)}. Shorten the lists.")
    if job.refusal:
        raise InputError(f"{job.entry.title}: {job.refusal}")
    try:
        session.call(Session.load, job.entry)
        session.call(Session.set_up, job, schedule.request.method)
        mean_s = session.call(Session.run_bare, calls)
    except CaseError as error:
        raise InputError(f"the case failed: {error}") from error
    finally:
        kept.kept = None  # this process is no worker, and may go on to other cases
    unit, scale = time_unit(mean_s)
    terminal.tell(
        f"Ran {plural(calls, 'call')}, {significant(mean_s * scale)} {unit} each on average. "
        "Nothing was verified or saved."
    )

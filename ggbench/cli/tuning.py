"""`--dump-kernel` and `--profile`: for looking inside one kernel."""

import re
from pathlib import Path

from ggbench.cli import terminal
from ggbench.files import create_folder, write_atomically
from ggbench.harness.experiment import require_between
from ggbench.harness.ledger import Ledger
from ggbench.harness.listener import Listener
from ggbench.harness.probe import Prober
from ggbench.harness.process import CaseError
from ggbench.harness.session import Session
from ggbench.ops.errors import InputError
from ggbench.units import plural, significant, time_unit


def dump_kernels(ledger: Ledger, folder: Path, listener: Listener) -> None:
    placements = [tally.placement for tally in ledger.tallies[: len(ledger.experiment.cases)]]
    ours = {
        n: p for n, p in enumerate(placements) if p.entry.fuses and not p.entry.build and p.device
    }
    if not ours:
        raise InputError("only cpu and cuda have kernels of ours to dump. Add one to --backend.")
    create_folder(folder, "Choose another --dump-kernel folder.")
    with Prober(listener) as prober:
        for number, placement in ours.items():
            work = placement.case.description
            stem = re.sub(r"\W", "-", f"{number}-{work.op}-{work.dtype}-{placement.entry.name}")
            try:
                listings = prober.ask(placement.entry, "listings", placement.job)
            except CaseError as error:
                raise InputError(f"cannot generate {stem}: {error.reason}") from error
            for extension, text in listings.items():
                write_atomically(folder / f"{stem}.{extension}", text.encode())
                terminal.tell(f"Wrote {folder / stem}.{extension}")


def profile(ledger: Ledger, calls: int) -> None:
    require_between("--profile", calls, 1, 10**9)
    if len(ledger.tallies) > 1:
        raise InputError(f"--profile runs one case, not {len(ledger.tallies)}. Shorten the lists.")
    placement, session = ledger.tallies[0].placement, Session()
    if placement.refusal:
        raise InputError(f"{placement.entry.title}: {placement.refusal.reason}")
    try:
        session.load(placement.entry)
        session.set_up(placement.job, ledger.experiment.settings)
        mean_s = session.run_bare(calls)
    except Exception as error:
        raise InputError(f"the case failed: {session.explain(error)}") from error
    unit, scale = time_unit(mean_s)
    terminal.tell(
        f"Ran {plural(calls, 'call')}, {significant(mean_s * scale)} {unit} each on average. "
        "Nothing was verified or saved."
    )

from contextlib import closing

from ggbench.cases.options import GGML_LIB
from ggbench.cli.options import OutputOptions, taking

EXAMPLES = "--json", "--ggml-lib new=build"


@taking({"Options": [GGML_LIB]})
def command(output: OutputOptions, **given: object) -> None:
    """With --ggml-lib, list those builds' devices instead."""
    from ggbench.backends import registry
    from ggbench.cases.expand import ggml_builds
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.measuring.environment import capture_environment
    from ggbench.planning.probe import Prober
    from ggbench.reports.devices import BackendRow, DevicesReport

    destination, environment = Destination.choose(output), capture_environment()
    with closing(Prober(ProgressListener())) as prober:
        probes = {
            entry.title: prober.probe(registry.BACKENDS.get(entry.devices_of, entry))
            for entry in ggml_builds(given) or registry.BACKENDS.values()
        }
    backends = [
        BackendRow(title, p.error.reason if p.error else None, p.versions, p.devices)
        for title, p in probes.items()
    ]
    destination.send(DevicesReport(environment, backends))

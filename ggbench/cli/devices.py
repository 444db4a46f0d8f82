"""`ggbench devices`."""

from ggbench.cli.options import GgmlLibs, OutputOptions


def devices(output: OutputOptions, ggml_lib: GgmlLibs = None) -> None:
    """List the backends, the devices each can use, and what is missing.

    With --ggml-lib, list those builds' devices instead.
    """
    from ggbench.backends import registry
    from ggbench.cli.expand import ggml_builds
    from ggbench.cli.output import Destination
    from ggbench.cli.progress import ProgressListener
    from ggbench.harness.environment import capture_environment
    from ggbench.harness.probe import Prober
    from ggbench.reports.devices import BackendRow, DevicesReport

    destination = Destination.choose(output)
    environment = capture_environment()
    with Prober(ProgressListener()) as prober:
        probes = [
            prober.probe(entry) for entry in ggml_builds(ggml_lib) or registry.BACKENDS.values()
        ]
    backends = [
        BackendRow(p.entry.title, p.error.reason if p.error else None, p.versions, p.devices)
        for p in probes
    ]
    destination.send(DevicesReport(environment, backends))

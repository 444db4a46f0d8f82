import platform

import pytest

from ggbench.backends import limits, system

GIB = 1 << 30
LAYOUTS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": GIB,
        "sys/fs/cgroup/pod/memory.current": GIB // 2,
        "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB // 4}",
        "sys/fs/cgroup/pod/cpu.max": "400000 100000",
    },
    "v1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB // 2,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB // 4}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 400000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.fixture(params=LAYOUTS)
def container(request, tmp_path, monkeypatch):
    """1 GiB and a quota of 4 CPUs, on a host with 8 cores."""
    for name, content in LAYOUTS[request.param].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(system, "physical_cores", lambda: 8)
    monkeypatch.setattr(system, "logical_cpus", lambda: 8)


def test_a_containers_limits_are_seen(container):
    memory = limits.host_memory()
    assert (memory.container_limit_bytes, memory.available_bytes) == (GIB, GIB * 3 // 4)
    assert limits.default_threads() == 4


def test_a_case_beyond_the_limit_is_refused_with_both_figures(container, cli):
    result = cli("add --size 500M --backend cpu")
    assert (result.code, result.out) == (2, "")
    for part in ("6,000 MiB", "limit of 1,024 MiB", "768 MiB", "largest size that fits"):
        assert part in result.message
    offered = result.message.split("about ")[1].rstrip(".")
    assert (
        cli(f"add --size {offered} --backend cpu --dry-run --json").json["cases"][0]["status"]
        == "planned"
    )


def test_in_place_is_offered_when_it_would_fit(container, cli):
    assert "--inplace" in cli("add --size 60M --backend cpu").message


def test_more_threads_than_the_quota_warns(container, cli):
    result = cli("add --size 1K --threads 8 --rounds 1 --samples 1")
    assert "8 threads exceed the 4 CPUs" in result.message


def test_the_peak_can_be_sampled_where_there_is_no_high_water_mark(monkeypatch):
    monkeypatch.setattr(system.ResidentPeak, "_reset_high_water_mark", lambda self: False)
    peak = system.ResidentPeak()
    held = b"x" * (64 << 20)
    assert peak.stop() == pytest.approx(len(held), rel=0.1)
    assert peak.source == "sampled RSS"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_the_peak_forgets_memory_that_the_heap_has_kept():
    peak = system.ResidentPeak()
    pieces = [bytearray(b"x") * (32 << 10) for _ in range(1000)]
    del pieces[:-1]  # the last one keeps the heap from shrinking
    peak.forget()
    assert peak.stop() < 8 << 20

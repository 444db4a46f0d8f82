"""Which cases share a worker, and how long a worker lasts."""

from ggbench.process import PartyWorker


def test_only_cases_with_the_same_tensors_and_backend_share(cli):
    line = "add --size 4K --dtype f32,f32,f16 --backend cpu,numpy --rounds 2 --samples 3 --json"
    cases = cli(line).json["cases"]
    sharing = [(case["dtype"], case["backend"]) for case in cases if case["shares"]]
    assert sharing == [("f32", "cpu")] * 2
    assert {(case["status"], *map(len, case["samples_s"])) for case in cases} == {("ok", 3, 3)}
    assert all(case["host_peak_bytes"] and case["error"] for case in cases)


def test_two_parties_of_one_group_have_a_worker_each(cli):
    line = "add --size 4K --dtype f32,f16 --backend cpu,cpu --rounds 2 --samples 3 --json"
    found = [(case["shares"], *map(len, case["samples_s"])) for case in cli(line).json["cases"]]
    assert found == [("tensors", 3, 3)] * 4


def test_a_worker_serves_one_round_of_every_case(cli, monkeypatch):
    started, start = [], PartyWorker.__init__
    monkeypatch.setattr(PartyWorker, "__init__", lambda *args: started.append(start(*args)))
    run = cli("neg,abs,sqr --size 4K --backend cpu,cpu --max-time 0.01s --samples 3 --json").json
    assert ({len(case["samples_s"]) for case in run["cases"]}, len(started)) == ({2}, 2)

from contextlib import closing

from cliff_search import CASES, Racer, random_cases

from ggbench.ops.declaration import OPS


def test_the_cases_are_seeded_and_meet_every_op():
    cases = list(random_cases(0, CASES))
    titles = [title for title, _ in cases]
    assert {work.op for _, work in cases} == {*OPS, "graph"}
    assert titles[:40] == [title for title, _ in random_cases(0, 40)]
    assert titles[:40] != [title for title, _ in random_cases(1, 40)]


def test_workers_race_case_after_case():
    small = [w for _, w in random_cases(0, CASES) if w.op == "exp" and w.elements < 1 << 20]
    with closing(Racer({"backend": "cpu,numpy"})) as racer:
        results = [racer.race(work) for work in small[:2]]
    assert [result["peer"] for result in results] == ["numpy", "numpy"]
    assert all(
        min(result["speed"], result["compile_s"], result["peer_s"]) > 0 for result in results
    )

"""Says which jobs of a group share a worker and its tensors. Such a set is called a party.

Jobs with different tensors, such as two dtypes, stay apart. In one process their rounds were no
steadier, and their ratio moved, because each evicted the other's tensors from the cache.
"""

from collections.abc import Mapping

from ggbench.backends.protocol import Sharing
from ggbench.planning.job import Job


def form_parties(jobs: Mapping[int, Job]) -> tuple[tuple[int, ...], ...]:
    alike: dict[object, list[int]] = {}
    for index, job in jobs.items():
        if not _obstacle(job):
            assert isinstance(job.sharing, Sharing)
            alike.setdefault((job.sharing.key, job.threads, _layout(job)), []).append(index)
    return tuple(tuple(members) for members in alike.values() if len(members) > 1)


def why_apart(job: Job, rival: Job) -> str:
    """Say why two jobs that are in no party together have a worker each."""
    if reason := _obstacle(job) or _obstacle(rival):
        return reason
    if (job.threads, _layout(job)) != (rival.threads, _layout(rival)):
        return "their settings differ"
    return "they load different libraries"


def _layout(job: Job) -> object:
    """Make a key that is equal for jobs whose tensors are alike in type, place and value."""
    tensors = ((t.dtype, t.shape, offset) for t, offset in job.plan.offsets.items())
    return job.case.work.key, job.settings.fusion, job.settings.repack, *tensors


def _obstacle(job: Job) -> str | None:
    if job.on.id != "cpu":
        return "they run on a card"
    if job.plan.overwritten:
        return "they work in place"
    if job.copies:
        return "their caches are cold"
    return job.sharing if isinstance(job.sharing, str) else None

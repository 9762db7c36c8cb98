"""Train all members to their end, with a checkpoint after each leg."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from xchm.bars import progress_bar
from xchm.errors import XchmError
from xchm.training.cache import Cache
from xchm.training.crews import crew
from xchm.training.member import Job
from xchm.training.progress import Progress


def train(
    job: Job, cache: Cache, starts: Sequence[Progress], names: Sequence[str]
) -> list[Progress]:
    """``names`` are those of the members' checkpoints."""
    members = [start.resumed(cache.folder / n) for start, n in zip(starts, names, strict=True)]

    def steps_done() -> int:
        return sum(m.schedule.planned if m.schedule.is_over else m.schedule.step for m in members)

    bar = progress_bar(
        "Resuming" if steps_done() else "Training",
        total=sum(member.schedule.planned for member in members),
        initial=steps_done(),
        unit="step",
        smoothing=0.05,
    )

    def save(index: int) -> None:
        with cache.writing(names[index]) as path:
            members[index].save(path)

    running: dict[Future[Progress], int] = {}
    try:
        with bar, crew(job, cache, len(members)) as submit:
            running |= {submit(m): i for i, m in enumerate(members) if not m.schedule.is_over}
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index = running.pop(future)
                    member = members[index] = future.result()
                    if not member.schedule.is_over:
                        running[submit(member)] = index
                    save(index)
                    if (best := member.schedule.best) is not None:
                        bar.set_postfix_str(f"validation MAE {best:.3g}", refresh=False)
                    bar.update(steps_done() - bar.n)
    finally:
        # After a failure or Ctrl-C, the crew has let the other legs end. They count too.
        for future, index in running.items():
            if future.done() and not future.cancelled() and not future.exception():
                members[index] = future.result()
                save(index)
    if not all(member.kept for member in members):
        raise XchmError(
            "Training diverged. Check the reference for extreme values, or lower learning_rate=."
        )
    return members

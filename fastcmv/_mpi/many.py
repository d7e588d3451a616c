"""Deal whole runs out to the ranks."""

from collections.abc import Callable, Iterable
from typing import Any

from fastcmv._engine.progress import Progress, check_progress
from fastcmv._mpi.ranks import Ranks
from fastcmv._result import Result
from fastcmv._runs.requests import Group, read_groups


def deal_out(
    comm: Any,
    runs: Iterable[Any],
    progress: Progress,
    run_groups: Callable[[list[Group], Progress], dict[int, Result]],
) -> dict[int, Result]:
    """All the results, by the run's number. Each group is dealt in turn, so the work is even."""
    with (ranks := Ranks(comm)).together():
        check_progress(progress)
        groups = read_groups(runs)
        listed = [(group, request) for group in groups for request in group.requests]
        ranks.require_same(
            runs=[
                (number, group.options, dict(model.params)) for group, (number, model, _) in listed
            ]
        )
        own, dealt = [], 0
        for group in groups:
            if requests := group.requests[(ranks.rank - dealt) % ranks.size :: ranks.size]:
                own.append(group._replace(requests=requests))
            dealt += len(group.requests)
        parts = ranks.collect(run_groups(own, progress if ranks.rank == 0 else False))
        return {number: result for part in parts for number, result in part.items()}

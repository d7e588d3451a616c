"""What the kinds of population share: one member's move, and the terms of a cloud of members."""

from collections.abc import Callable

from fastcmv._compiler.frame import Scope
from fastcmv._engine.coefficients import add_column
from fastcmv._engine.run import Run
from fastcmv._engine.step import is_between_rows
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy_rows
from fastcmv._measure.particles import Worker
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.sums import SumsPass, run_sums_pass
from fastcmv._model import MOVERS, Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel


def require_finite_sources(model: Model) -> None:
    if model.cells is not None and model.has("common_diffusion"):
        raise ModelError(
            "with cells and common_diffusion, population= needs data that reveal the noise of "
            "every cell at every step: no sensor, no missing cell, one step a gap and no n_members"
        )


def reads_terms_of_each_particle(model: Model) -> bool:
    """Whether a member's move may need the filter's terms at the member's own state."""
    moves_by_m = any(model.names(part, "m") for part in MOVERS)
    return moves_by_m and any(term.per_particle for term in model.measure.values())


@inlined
def move_members(run: Run, worker: Worker, shocks: Floats) -> None:
    """Step the states in ``worker.x`` as the run steps its particles.

    ``shocks`` has a row of ΔB for each source. ``worker.first`` is the address of the members' own
    noise.
    """
    worker.moves_members = True
    copy_rows(worker.previous, worker.x, worker.lanes)
    run.move(run, worker)
    for source in range(len(shocks)):
        add_column(worker.x, 1.0, run.path.common, source, shocks[source], worker)
    if run.finish_move:
        run.finish_move(run, worker)
    worker.moves_members = False


@inlined
def leaves_a_row(run: Run) -> bool:
    """Whether the next step is the first since a row, when the members' accumulators are zeroed.

    Not at the row itself, since a further sample at the same time must still see them.
    """
    at_start = run.substep == 0 and run.segment == run.segments[run.row]
    return at_start and is_between_rows(run) and run.particles.scope.row > 0


class CloudTerms(SumsPass):
    """All the terms of a cloud that no run sweeps."""

    passes: list[Callable[[], None]]

    def __init__(self, planner: TermPlanner, scope: Scope, local_rows: int) -> None:
        """Allocates what the planner's cloud still lacks."""
        stage = planner.stage()
        cloud = planner.particles
        cloud.scope = scope
        cloud.local = cloud.new_rows(local_rows)
        cloud.attached = cloud.new_rows(0)
        scratch = max(planner.scratch_rows, cloud.components)
        cloud.add_workers(scratch=scratch, z=0, previous=0, point=planner.point_size)
        super().__init__(particles=cloud, sums=stage.sums, passes=stage.passes)


@kernel
def take_terms(terms: CloudTerms) -> None:
    """Write the terms into the cloud's ``scope.values`` and ``local``."""
    run_sums_pass(terms)
    for i in range(len(terms.passes)):
        terms.passes[i]()

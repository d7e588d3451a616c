"""The parts of a run that is being built: the seams at which features plug in."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._data.schedule import Schedule
from fastcmv._engine import step
from fastcmv._engine.bound_model import BoundModel, Part
from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.noise import independent_normals
from fastcmv._engine.options import ESS_THRESHOLD, Options
from fastcmv._engine.run import Normals, Path, Task, TileTask
from fastcmv._kernels.memory import room_for
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    from fastcmv._engine.methods.sensor import SampleSensor
    from fastcmv._engine.methods.watch import Watch
    from fastcmv._engine.qmc.ordering import Ordering
    from fastcmv._engine.updates.cells import CellGroups

ONE_STEP = 0.2  # the drift's rate × step up to which Euler's step counts as accurate
UNSTABLE = 2.0  # and from which it is unstable

Plugin = Callable[["RunParts"], None]
"""A feature: it adds to the parts, or replaces some, before the run is made of them."""


@dataclass
class RunParts:
    """A procedure here is a kernel, or ``functools.partial(kernel, struct)``.

    Its struct must not hold the run, which it gets as an argument: in a cycle, the particles would
    outlive their filter.
    """

    bound: BoundModel
    options: Options
    normals: Normals = independent_normals
    move: TileTask = field(init=False)
    sweep: Task = step.sweep
    quasi_normals: Callable[..., None] | None = None  # as in `Worker`
    quasi_uniforms: Callable[..., None] | None = None  # as in `Frame`
    ordering: "Ordering | None" = None  # with qmc

    # How the steps are fitted to the drift: see `stepping`.
    automatic_steps: bool = False  # a gap may get more steps than the schedule has
    largest_rate_step: float = math.inf  # above it, a particle takes shorter steps of its own
    choose_steps: Task | None = None  # when a gap opens; it writes `Run.steps`
    agree_on_largest: Callable[[], None] | None = None  # over MPI: replaces this number by
    largest_of_ranks: Floats = field(default_factory=lambda: np.zeros(1))  # its maximum

    # The update by a sample: the model's own function, or that of its sensor.
    log_density: TileLoop | None = None
    sample_sensor: "SampleSensor" = field(init=False)

    # The update by a path.
    path: Path = field(init=False)
    cells: "CellGroups | None" = None
    prepare_update: Task | None = None  # once a step, for what the particles share
    update_before_move: TileTask | None = None  # once a tile, for what needs the old state
    update_weights: TileTask | None = None  # once a tile, after the move
    settle_owed: Callable[..., None] | None = None  # sees the residuals of a gap in a hole
    update_cost: int = 0  # for one particle, in moves of one component

    # Tasks, in the order in which a step runs them.
    before_terms: list[Task] = field(default_factory=list)
    before_step: list[Task] = field(default_factory=list)  # the clock is set, the cloud still old
    before_move: list[TileTask] = field(default_factory=list)
    after_move: list[TileTask] = field(default_factory=list)  # the coefficients are in scratch
    before_weighing: list[TileTask] = field(default_factory=list)  # in every sweep, moved or not
    after_merge: list[Task] = field(default_factory=list)  # of the sums, before any is read
    at_row: list[Task] = field(default_factory=list)  # the row is recorded, and not yet resampled
    resample: Callable[[], None] | None = None
    ess_threshold: float = ESS_THRESHOLD  # unless the options have one
    after_resampling: list[Callable[[], None]] = field(default_factory=list)
    after_step: list[Task] = field(default_factory=list)
    on_load: list[Callable[[Schedule], None]] = field(default_factory=list)  # in Python

    # Over MPI, it makes a procedure that replaces an array by its sum over the ranks.
    pooled_sum: Callable[[Floats], Callable[[], None]] | None = None

    # The remedies of ``method=``: see `methods.watch`.
    watch: "Watch | None" = None
    # In Python, with the row and the states from which its gap was crossed, if guiding moved those.
    # A run that keeps ancestors, and has no such task, never moves them.
    on_moved_starts: list[Callable[[int, Floats], None]] = field(default_factory=list)
    stack_ranks: Callable[[Floats], Floats] = lambda own: own[None]  # of MPI, along a new axis
    errors: list[BaseException] = field(default_factory=list)  # of procedures that run in Python

    finishes_rows_apart: bool = False  # from their last move, so the terms are known in between
    keeps_ancestors: bool = False  # in `Particles.ancestors`
    noise_sources: int = 0  # that `normals` is asked for
    scratch_rows: int = 0
    point_size: int = 0
    varying: list[Bound] = field(default_factory=list)  # coefficients in the one loop of the move

    def keep_one_step_a_gap(self) -> None:
        """For a feature that cannot take substeps: the particles then cut their own steps."""
        if self.automatic_steps:
            self.automatic_steps = False
            self.largest_rate_step = ONE_STEP

    def keep_the_schedule(self) -> None:
        """For a study of Euler's scheme itself, whose steps nothing may shorten."""
        self.automatic_steps = False
        self.largest_rate_step = math.inf

    def need_scratch(self, rows: int) -> None:
        """Every tile loop fills the workers' scratch from its first row."""
        self.scratch_rows = max(self.scratch_rows, rows)

    def loop(self, function: Bound | None) -> TileLoop | None:
        """A tile loop for this function alone."""
        return function and tile_loop((function,), self.bound.particles.tile_size, True)

    def coefficient(
        self, part: Part | None, rows: int, columns: int = 1, *, by_particle: bool = False
    ) -> Coefficient:
        """A function is evaluated once a step, unless it varies or must be ``by_particle``."""
        if part is None:
            return Coefficient(uniform=np.zeros((rows, 1)))
        coefficient = Coefficient(rows=rows, columns=columns)
        if not isinstance(part, Bound):
            coefficient.uniform = part.reshape(-1, 1).copy()
        elif part.varies or by_particle:
            coefficient.varies = True
            coefficient.first = sum(each.size for each in self.varying)
            self.varying.append(part)
            self.need_scratch(coefficient.first + part.size)
        else:
            coefficient.uniform = np.zeros((part.size, 1))
            coefficient.loop = tile_loop((part,), 1)
        return coefficient

    def noisy_path(self, sensor: Coefficient) -> Path:
        """A path with the model's ``sensor_noise`` and ``common_diffusion``."""
        bound = self.bound
        noise = bound.sensor_noise()
        is_matrix = len(noise.shape) == 2
        blocks, height, width = (1, *noise.shape) if is_matrix else (bound.channels, 1, 1)
        common = bound.common_diffusion(blocks * width)
        rest, precision, bridge_pull, bridge_noise = np.zeros((4, blocks, height, height))
        path = Path(
            sensor=sensor,
            common=self.coefficient(common, bound.particles.components, blocks * width),
            noise=self.coefficient(noise, bound.channels),
            rest=rest,
            precision=precision,
            gain=np.zeros((blocks, height, width)),
            hidden=np.zeros((blocks, width, width)),
            bridge_pull=bridge_pull,
            bridge_noise=bridge_noise,
            matrices=np.zeros((3, height, height)),
        )
        path.factors = path.noise.uniform.reshape(-1, height, width)
        return path

    def carry_between_steps(self, rows: int, *, gained: bool) -> None:
        """Allocate `Path.carry` and `Path.gained` when a gap first has more than one step."""
        path = self.path
        particles = self.bound.particles
        path.carry = path.gained = np.zeros((0, 0, 0))

        parts = weakref.proxy(self)  # a plugin may yet change the steps

        def allocate(schedule: Schedule) -> None:
            if not len(path.carry) and (parts.automatic_steps or has_substeps(schedule)):
                what = f"n_particles = {particles.n} with a dt shorter than the gaps"
                with room_for(particles.n * (rows + gained), what):
                    path.carry = particles.new_rows(rows)
                    path.gained = particles.new_rows(int(gained))

        self.on_load.append(allocate)


def has_substeps(schedule: Schedule) -> bool:
    """Whether any gap has more than one step."""
    return bool(schedule.steps.sum() > np.count_nonzero(np.diff(schedule.segments)))


def steps_by_row(schedule: Schedule) -> Any:
    """The number of steps in the gap before each row."""
    return np.diff(np.append(0, np.cumsum(schedule.steps))[schedule.segments])

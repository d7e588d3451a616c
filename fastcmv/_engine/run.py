"""Everything that a run's compiled code reads and writes."""

from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.path import Path
from fastcmv._measure.particles import Particles
from fastcmv._measure.planner import Stage
from fastcmv._numba.arrays import Floats1, Floats2, Integers1
from fastcmv._numba.structs import Struct, Task

# The first lines of a run's table. The scope's values that are not measure terms follow.
ESS, RESAMPLED, LOG_MASS, LOG_LIKELIHOOD, VALUES = range(5)


class Motion(Struct):
    """How a particle moves. A loop's address is 0 where the model has nothing for it."""

    coefficients: int  # fills scratch with all that varies between particles
    drift: Coefficient
    diffusion: Coefficient
    transition: Coefficient
    transition_z: bool  # it names z
    after_step: int
    after_step_z: bool
    refinement: int  # each normal is the scaled sum of so many of a finer run's


class Run(Struct):
    # The phases call each other by address. Numba would compile a callee again inside each caller.
    step: int
    sweep: int
    move_tile: int
    sum_tile: int
    merge: int

    particles: Particles
    motion: Motion
    path: Path
    log_density: int
    each_step: Stage  # the measure
    each_row: Stage  # that, the state's moments and the records
    has_measure: bool
    measured: int  # how many of the scope's values are measure terms
    sums_state: bool  # each step's sums would reveal a state that is not finite
    separate: bool  # finish a row apart from its last move, so that m is known in between
    reset: Integers1
    resample: int  # a procedure, or 0
    method: int
    least_ess: float
    ancestors: Integers1  # of the last resampling; empty unless wanted
    at_row: list[Task]  # these watch each row, before any resampling
    after_resampling: list[Task]

    # The schedule, as in `Schedule`, and the results.
    data: Floats2
    levels: Floats2
    edges: Floats1
    steps: Integers1
    segments: Integers1
    inputs: Floats2
    table: Floats2  # a column for each row of results

    # Where the run stands.
    row: int
    segment: int
    substep: int
    stale: bool  # the measure terms are not those of the cloud as it is
    log_mass: float
    log_likelihood: float

    # What the current sweep does.
    moves: bool
    opens_gap: bool
    closes_gap: bool
    scores: bool  # by log_density
    weighs: bool  # by that or by a sensor
    ends_row: bool
    shift: float  # of the log-weights
    checks: bool
    sums: bool
    stage: Stage

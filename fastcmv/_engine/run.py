"""Everything that a run's compiled code reads and writes. `build` fills it, and `step` runs it.

A *row* is one time of the results, and the *gap* before it is crossed in one or more *steps*.
A *sweep* is one pass over all the tiles of the cloud.
"""

from collections.abc import Callable

from fastcmv._compiler.frame import TileLoop
from fastcmv._engine.coefficients import Coefficient
from fastcmv._measure.particles import Particles, Worker
from fastcmv._measure.planner import Stage
from fastcmv._measure.sums import Sums
from fastcmv._numba.arrays import Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.structs import Struct

# The first lines of a run's table. The state's mean and variance follow, and then the records.
ESS, RESAMPLED, GUIDED, JITTERED, DEGENERATE, LOG_MASS, LOG_LIKELIHOOD, VALUES = range(8)

Task = Callable[["Run"], None]
TileTask = Callable[["Run", Worker], None]
Normals = Callable[[Floats1, Worker, int], None]
"""``normals(row, worker, source)`` fills a row with the step's normals for one source of noise."""


class Motion(Struct):
    """How a particle moves."""

    coefficients: TileLoop | None  # fills scratch with every coefficient that varies by particle
    drift: Coefficient
    diffusion: Coefficient
    transition: Coefficient
    transition_normals: Integers1  # the components of z that it reads
    after_step: TileLoop | None
    after_step_normals: Integers1
    normals: Normals


class Path(Struct):
    """Observations dY = sensor dt + noise dB. With samples, its coefficients are absent.

    The channels come in independent blocks: one each, or one of all for a matrix of noise. Matrices
    have a leading axis of blocks, and zeros for the channels that are missing.
    """

    sensor: Coefficient
    common: Coefficient
    noise: Coefficient
    factors: Floats3  # the numbers of `noise`, by block
    increment: Floats1  # of Y over the gap
    weighs: bool  # this gap's increment tells the particles apart
    residuals: Floats3  # scratch, with a row for each channel
    shocks: Floats3  # scratch that keeps ΔB for the particles' crowds; empty if they have none
    identity: Coefficient  # in place of `common`, to write the shocks
    # What a particle keeps between the steps of one gap. Both are empty while gaps have one step.
    carry: Floats3
    gained: Floats3  # one row: the log-weight that it gains at the gap's end
    # See `holes`.
    in_hole: bool  # this gap starts or ends without some channel's Y
    owed_row: int  # the first of the attached rows, one for each channel
    owed_noise: Floats3  # the covariance that earlier gaps add to this one's

    # `path_noise` works these out once a step.
    rest: Floats3  # the covariance of the noise in what remains of the gap
    precision: Floats3  # of the residuals
    gain: Floats3  # dB = gainᵀ residuals + hidden normals
    hidden: Floats3
    bridges: bool  # each particle draws its own part of the increment, which is
    bridge_pull: Floats3  # this times the rest of the increment,
    bridge_noise: Floats3  # plus this times normals
    matrices: Floats3  # three to work in


class Run(Struct):
    particles: Particles
    motion: Motion
    path: Path

    # The phases of a step, in order. `RunParts` says what each is for.
    before_terms: list[Task]
    choose_steps: Task | None
    prepare_update: Task | None
    before_step: list[Task]
    sweep: Task
    before_move: list[TileTask]
    move: TileTask
    after_move: list[TileTask]
    update_weights: TileTask | None
    settle_owed: Callable[["Run", Worker, Floats2], None] | None
    finish_move: TileTask | None
    before_weighing: list[TileTask]
    log_density: TileLoop | None
    sum_tile: Callable[[Sums, Particles, Worker], None]
    merge: Callable[[Sums, Particles], None]
    after_merge: list[Task]
    at_row: list[Task]
    resample: Callable[[], None] | None
    after_resampling: list[Callable[[], None]]
    after_step: list[Task]

    each_step: Stage  # the measure terms
    each_row: Stage  # those, the state's moments and the records
    has_measure: bool
    n_measured: int  # how many of the scope's values are measure terms; they come first
    sums_whole_state: bool  # each step's sums would reveal a state that is not finite
    finishes_rows_apart: bool  # from their last move, so that the terms are known in between
    least_ess: float  # resample below it
    degenerate_ess: float  # below it, a row is not to be trusted
    accumulators: Integers1  # the components that the model resets after a sample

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
    memory: Floats1  # what plugins keep from one row to the next

    # What the current sweep does.
    moves: bool
    opens_gap: bool
    closes_gap: bool
    weighs_sample: bool
    weights_change: bool
    ends_row: bool
    plain_step: bool  # a particle's move and weight have the model's densities, given its old state
    shift: float  # is added to every log-weight
    checks_states: bool
    takes_sums: bool
    stage: Stage

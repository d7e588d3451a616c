"""Point processes in which each event is noise or a member of a cluster."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from fastcmv._compiler.binding import raised_by
from fastcmv._compiler.function import UserFunction
from fastcmv._errors import ModelError
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

# The arguments that each of a model's functions may name.
_ALLOWED = {
    "noise": ("u", "p"),
    "start": ("u", "p"),
    "follow": ("u", "parent", "age", "p"),
    "intensity": ("u", "cluster", "ages", "p"),
    "noise_total": ("p",),
    "start_total": ("p",),
    "follow_total": ("parent", "age", "p"),
    "intensity_total": ("cluster", "ages", "dt", "p"),
    "end": ("p",),
    "draw_noise": ("rng", "p"),
    "draw_start": ("rng", "p"),
    "draw_follow": ("rng", "parent", "age", "p"),
    "draw_member": ("rng", "cluster", "ages", "p"),
}


class PointProcess:
    """The functions and parameters of any cluster model."""

    def __init__(self, params: Mapping[str, Any] | None, **parts: Any) -> None:
        for name, part in parts.items():
            if part is None and not name.startswith("draw_"):
                raise ModelError(f"{name} must be a function or a number, not None")
        self.parts = {
            name: UserFunction(name, part, _ALLOWED[name])
            for name, part in parts.items()
            if part is not None
        }
        self._checked = Model(initial=0.0, params=params)  # which checks and freezes parameters

    @property
    def params(self) -> Mapping[str, Any]:
        return self._checked.params

    def with_params(self, /, **params: Any) -> Self:
        """A model with other values for some parameters. Nothing is compiled again."""
        other = copy.copy(self)
        other._checked = self._checked.with_params(**params)
        return other

    def features(self, marks: Floats) -> Floats:
        """What the model's functions see of these marks."""
        return marks

    def draw(self, name: str, **available: Any) -> Any:
        """One mark from the plain Python function ``name``."""
        if name not in self.parts:
            raise ModelError(f"simulate needs the model's {name}, a function that draws one mark")
        function = self.parts[name]
        try:
            return function.python(**{k: v for k, v in available.items() if function.names(k)})
        except Exception as error:
            raise raised_by(name, error) from error

    def _require_integral(self, name: str, argument: str, limit: str) -> None:
        if self.parts[name].names(argument) and not self.parts[f"{name}_total"].names(limit):
            raise ModelError(
                f"{name} names {argument}, so {name}_total must name {limit} and give the integral "
                f"over marks and over time up to {limit}"
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(params={dict(self.params)})"


class AnchorModel(PointProcess):
    """A model whose cluster is remembered by one event, its anchor, so that `detect` is exact."""

    kind: str
    bounds: Mapping[str, tuple[float, float]] | None = None  # what `fit` frees by default

    def __init__(self, params: Mapping[str, Any] | None, **parts: Any) -> None:
        super().__init__(params, **parts)
        self._require_integral("follow", "age", "age")

    @property
    def cumulative(self) -> bool:
        """Whether ``follow_total`` is an integral over time too, and not a rate."""
        return self.parts["follow_total"].names("age")


class LatestPointModel(AnchorModel):
    """Noise arrives at intensity γ(u), and cluster events at ε(u) + λ(u, the latest of them).

    Each function names what it needs, and may name ``p``. A constant may stand for a function.

    Args:
        noise, start: γ(u) and ε(u), per unit of mark and of time.
        follow: λ(u, parent). It may name ``age``, the time since the parent.
        noise_total, start_total: the integrals of γ and ε over the marks that can be observed.
        follow_total: that of λ, given ``parent``. If it names ``age``, as it must if ``follow``
            does, it is also integrated over time, from 0 to ``age``.
        draw_noise, draw_start, draw_follow: for `simulate`, plain Python functions of NumPy's
            ``rng`` that draw one mark. ``draw_follow`` may name ``parent`` and ``age``.

    ``params`` maps names to the values in ``p``.
    """

    kind = "latest"

    def __init__(
        self,
        *,
        noise: Any,
        start: Any,
        follow: Any,
        noise_total: Any,
        start_total: Any,
        follow_total: Any,
        params: Mapping[str, Any] | None = None,
        draw_noise: Any = None,
        draw_start: Any = None,
        draw_follow: Any = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _ALLOWED}
        super().__init__(params, end=0.0, **given)


class _EndingModel(AnchorModel):
    """Takes the arguments of `LatestPointModel`, and ``end``."""

    def __init__(self, *, end: Any, **arguments: Any) -> None:
        latest = LatestPointModel(**arguments)
        vars(self).update(vars(latest))
        self.parts |= PointProcess(None, end=end).parts


class MotherQuakeModel(_EndingModel):
    """One cluster at a time, whose events all follow its first.

    The arguments are those of `LatestPointModel`, but ``start`` acts only while no cluster is
    active. Each follower ends the cluster with probability ``end``, a number or a function of p.
    """

    kind = "mother"


class DominoModel(_EndingModel):
    """As `MotherQuakeModel`, but each event of a cluster follows the one before it.

    ``end`` is the probability that a follower ends its cluster.
    """

    kind = "domino"


class ClusterModel(PointProcess):
    """Cluster events arrive at an intensity that may depend on all the earlier ones.

    ``cluster`` is the array of their marks, oldest first, and ``ages`` the times since them. Both
    are empty until the first arrives.

    Args:
        noise, noise_total, draw_noise: as in `LatestPointModel`.
        intensity: λ(u, cluster, ages).
        intensity_total: its integral over marks. If it names ``dt``, as it must if ``intensity``
            names ``ages``, it is also integrated over the next ``dt`` of time.
        draw_member: for `simulate`, draws a mark given ``rng``, ``cluster`` and ``ages``.

    ``params`` maps names to the values that the functions read as ``p``.
    """

    def __init__(
        self,
        *,
        noise: Any,
        intensity: Any,
        noise_total: Any,
        intensity_total: Any,
        params: Mapping[str, Any] | None = None,
        draw_noise: Any = None,
        draw_member: Any = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _ALLOWED}
        super().__init__(params, **given)
        self._require_integral("intensity", "ages", "dt")

"""Why is this model slow?"""

from typing import Any

from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.report import Verdict, at, verdict
from fastcmv._data.observations import Observations
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._measure.general import Functional, Interaction
from fastcmv._measure.order import Rank
from fastcmv._measure.term import Term
from fastcmv._model import Model

# The terms that cost far more than a move, however fast their functions are.
_SLOW_TERMS = {
    Interaction: (
        "Interaction sums over all pairs, so each particle's step costs N calls. Use Convolution "
        "if k depends only on x - other, or Mean if k is a sum of products f(x) g(other)"
    ),
    Functional: (
        "Functional copies the cloud, and runs on one thread. Use Mean, Variance, Covariance or "
        "Quantile where they serve"
    ),
    Rank: "Rank sorts the cloud each time. Compare x with a Quantile if a threshold is enough",
}


class SpeedReport(dict[str, Verdict]):
    """For each function and slow term by name: ``vectorised``, and the ``reason``."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        below = "\n" + " " * (width + len("  SLOW: "))
        return "\n".join(
            f"{name:{width}}  {'fast' if each.vectorised else 'SLOW'}: "
            + each.reason.replace("\n", below)
            for name, each in self.items()
        )


def explain_speed(
    model: Model, observations: Observations, *, inputs: Any = None, **options: Any
) -> SpeedReport:
    """Whether each function's loop over particles vectorised and, if not, which line stopped it.

    It compiles the model for these observations and `run_filter` options, and runs nothing. One
    slow coefficient slows the others, since they share a loop.

    ``inputs`` is as in `run_filter`.
    """
    checked = Options.checked(model, 1, **options)
    data = schedule_data(model, observations, checked, inputs)
    engine = Engine(data.start(model), checked, data.layout, 0)
    tile = engine.particles.tile_size
    report = SpeedReport(
        {each.function.name: verdict(each, tile) for each in engine.bound.functions()}
    )
    groups = {"measure": model.measure, "population": model.population, "record": checked.record}
    for argument, terms in groups.items():
        for name, term in terms.items():
            if type(term) in _SLOW_TERMS:
                report[f"{argument}[{name!r}]"] = _slow_term(term)
    return report


def _slow_term(term: Term) -> Verdict:
    functions = (each for each in vars(term).values() if isinstance(each, UserFunction))
    codes = (each.python.__code__ for each in functions)
    places = ((code.co_filename, code.co_firstlineno) for code in codes)
    return Verdict(False, at(_SLOW_TERMS[type(term)], places))

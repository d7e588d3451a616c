"""Every public function, class and method has a docstring that names its arguments."""

import inspect
import re

import fastcmv as fc

MODULES = (fc, fc.clusters, fc.kernels, fc.logpdf, fc.models, fc.plot, fc.studies)

# Users get these from a call, and never give their constructors any arguments.
RETURNED = {
    fc.Fit,
    fc.Forecast,
    fc.Observations,
    fc.Posterior,
    fc.Result,
    fc.Simulation,
    fc.Simulations,
    fc.Smoothed,
    fc.clusters.ClusterFit,
    fc.clusters.Detection,
    fc.clusters.ParticleDetection,
    fc.clusters.SimulatedEvents,
    fc.models.Exact,
    fc.studies.Advice,
    fc.studies.Convergence,
    fc.studies.Extrapolated,
    fc.studies.LeadingError,
    fc.studies.Slope,
}


def public_callables():
    """What the public modules export, and the methods of the classes among that."""
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                yield name, value
            if inspect.isclass(value):
                for member, method in inspect.getmembers(value, inspect.isroutine):
                    is_ours = str(getattr(method, "__module__", "")).startswith("fastcmv")
                    if is_ours and not member.startswith("_"):
                        yield f"{name}.{member}", method


def undocumented(value):
    """What the docstring lacks."""
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    if not text or text.startswith(f"{value.__name__}("):  # a dataclass makes up one of that form
        return ["a docstring"]
    if inspect.isclass(value) and (value in RETURNED or issubclass(value, Exception)):
        return []
    words = {"self", *re.findall(r"\w+", text)}
    return [
        name
        for name, parameter in inspect.signature(value).parameters.items()
        if name not in words
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def test_every_public_name_has_a_docstring_with_its_arguments():
    found = list(public_callables())
    assert {"run_filter", "Filter.load", "weighted_mean"} <= {name for name, _ in found}
    assert {name: lacks for name, value in found if (lacks := undocumented(value))} == {}


def test_a_missing_docstring_or_argument_is_noticed():
    def scaled(values, factor):
        """Larger ``values``."""

    assert undocumented(scaled) == ["factor"]
    assert undocumented(lambda values: values) == ["a docstring"]

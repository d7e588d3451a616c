"""Fit a cluster model to an earthquake catalogue, and draw a map and a timeline.

    python examples/earthquakes.py catalogue.csv --save clusters.png

The file is a download from the USGS, or the text format of any FDSN event service.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fastcmv as fc


def read(path, last):
    with open(path, encoding="utf-8") as file:
        frame = pd.read_csv(path, sep="|" if "|" in file.readline() else ",")
    newest = np.argsort(fc.clusters.Events.from_dataframe(frame).times)
    return frame.iloc[newest[-last:]] if last else frame


def report_aftershocks(frame, events, found, radius, days):
    sizes = [name for name in frame if name.lower() in ("mag", "magnitude")]
    if not sizes:
        return
    main = np.nanargmax(frame[sizes[0]])
    age = events.times - events.times[main]
    near = fc.clusters.distance(events.marks, events.marks[main]) <= radius
    after = near & (age > 0) & (age <= days)
    print(f"The largest shock is the M{frame[sizes[0]].iloc[main]} of {events.dates[main]}.")
    report(f"events within {radius:g} km and {days:g} days after it", found, after)


def report(what, found, chosen):
    if count := chosen.sum():
        members = np.count_nonzero(found.labels[chosen])
        print(
            f"Of {count} {what}, the most likely labelling puts {members} ({members / count:.1%}) "
            f"in a cluster; the mean membership is {found.membership[chosen].mean():.3f}."
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("catalogue")
    parser.add_argument("--kind", choices=["domino", "mother", "latest"], default="domino")
    parser.add_argument("--last", type=int, metavar="N", help="use only the last N events")
    parser.add_argument("--min-width", type=float, help="of the aftershock kernel, in km")
    parser.add_argument("--radius", type=float, default=25, help="of the aftershock zone, in km")
    parser.add_argument("--days", type=float, default=14, help="after the largest shock")
    parser.add_argument("--save", metavar="PATH")
    options = parser.parse_args(arguments)

    frame = read(options.catalogue, options.last)
    events = fc.clusters.Events.from_dataframe(frame)
    model = fc.clusters.EarthquakeModel(events, options.kind, min_width=options.min_width)
    fitted = fc.clusters.fit(model, events)
    found = fc.clusters.detect(fitted.model, events)

    print(f"Log-likelihood {fitted.log_likelihood:.1f} after {fitted.runs} runs.")
    for name, value in fitted.params.items():
        print(f"  {name:12} {value:.4g}{' (at a bound)' * (name in fitted.at_bound)}")
    report("events", found, np.full(len(events), True))
    report_aftershocks(frame, events, found, options.radius, options.days)

    figure, (left, right) = plt.subplots(1, 2, figsize=(14, 5), layout="constrained")
    found.plot_map(left)
    found.plot_timeline(right)
    if options.save:
        figure.savefig(options.save, dpi=110)
    else:
        plt.show()


if __name__ == "__main__":
    main()

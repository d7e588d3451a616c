import matplotlib
import numpy as np

from examples import moving_source, scheme_orders

matplotlib.use("agg")


def test_the_filter_finds_the_moving_source(tmp_path):
    options = f"--pixels 24 --particles 2000 --frames 40 --save {tmp_path}/source.png"
    error, claimed = moving_source.main(options.split())
    assert claimed / 2 < error < 2 * claimed < 0.15
    assert (tmp_path / "source.png").stat().st_size


def test_higher_orders_have_smaller_errors(tmp_path):
    errors = scheme_orders.main(f"--particles 20000 --paths 6 --save {tmp_path}/orders.png".split())
    assert np.all(errors[2:, -1] < errors[:2, -1].min() / 3)
    assert (tmp_path / "orders.png").stat().st_size

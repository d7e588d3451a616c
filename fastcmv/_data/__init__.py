"""Numbers, times and inputs, read from the containers in which users hold them."""

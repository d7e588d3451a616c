"""What one step is. Start with `step`, and with `euler` for the mathematics."""

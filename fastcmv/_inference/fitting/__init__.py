"""Maximum likelihood, and the posterior of the parameters."""

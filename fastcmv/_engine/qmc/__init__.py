"""``qmc=True``. `plugin` explains the method, and `ordering` puts the cloud in order."""

"""The law of the state given later data too."""

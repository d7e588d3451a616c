"""What a run does at a row beyond the bootstrap filter: the choices of ``method=``."""

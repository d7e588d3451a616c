"""The compiled forms of the log-densities in ``fastcmv.logpdf``."""

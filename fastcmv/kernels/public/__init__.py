"""The checked kernels that `fastcmv.kernels` exports, for Python and compiled code alike."""

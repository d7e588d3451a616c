"""One cloud over the ranks of an MPI communicator. Only a run with ``comm=`` imports this."""

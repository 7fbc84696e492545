"""MPI, the settings, communicators, and the life of a rank."""

"""mpijax with the launchers, MPI libraries and machines that its users have."""

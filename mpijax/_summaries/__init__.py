"""Records that summarise samples, and their merges across ranks."""

"""The values that collectives, messages and communicators give, on every transport."""

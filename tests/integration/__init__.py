"""The manual, the examples, stored results, and other libraries."""

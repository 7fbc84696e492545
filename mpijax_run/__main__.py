"""Lets ``python -m mpijax_run`` do the same as the ``mpijax-run`` command."""

from . import main

main()

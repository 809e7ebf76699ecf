"""`python -m deployments.cli` runs the `fraudflow` command."""

from deployments.cli import main

main()

"""`python -m jaxsl` is the `jaxsl` command."""

from jaxsl.cli.app import main

main()

"""Run the `jaxsl` command as `python -m jaxsl`."""

from jaxsl.cli.app import main

main()

"""The `jaxsl` command. It parses flags, calls the library, and prints the answer."""

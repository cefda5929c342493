"""The `jaxsl` command. It parses, calls the library and prints."""

"""What touches the machine: users' files, jaxsl's archives, and the memory that there is."""

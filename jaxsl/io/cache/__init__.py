"""What is kept on disk so that a new process starts fast."""

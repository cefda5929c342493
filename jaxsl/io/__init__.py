"""Reading users' files, and writing and reading archives."""

"""The eager front end: input checks, choice of method, progress, results and summaries."""

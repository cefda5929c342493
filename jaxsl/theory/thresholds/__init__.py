"""One object for each kind of threshold, and the lines that they trace."""

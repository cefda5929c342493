"""Read users' tables, from files or from memory, into patterns with labels or targets.

`load` has the entry points. A source passes through these steps:

1. `delimited` or `formats` parses it into a `table.Sheet`, whose columns have no roles yet.
2. `roles` decides which columns are features, which is the outcome, and which are left out.
3. `cells` reads each column as amounts or as a category.
4. `columns` encodes the features as patterns, and deals with missing cells.

The reader guesses only where a guess is safe, and notes what it decided in the `Layout`. Elsewhere
it raises one ValueError, which lists the table's problems and the flags that settle them.
"""

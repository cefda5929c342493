"""Users' data: delimited text, LIBSVM, NumPy files, and tables in memory."""

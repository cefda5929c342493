"""`fit`: from a raw table to coefficients, with the prior's scale chosen by the evidence."""

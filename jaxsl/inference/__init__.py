"""Message passing: the means, variances and free entropies of AMP, VAMP and EP."""

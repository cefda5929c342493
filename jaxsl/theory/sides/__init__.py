"""The two sides of the free entropy φ = G_S + α·G_E: that of the weights, and that of the patterns.

The weights turn conjugate parameters into overlaps, and the patterns turn overlaps into conjugate
parameters. A saddle point is a fixed point of the two, applied in turn.
"""

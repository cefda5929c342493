"""Studies, which sample random instances over a grid of sizes and loads, beside the theory."""

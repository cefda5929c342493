"""The free entropy φ_t of the tilted measure, and its landscape."""

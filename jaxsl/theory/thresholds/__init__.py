"""The thresholds in α, with one class for each kind, and their lines along a parameter."""

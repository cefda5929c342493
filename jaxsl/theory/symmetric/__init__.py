"""The replica-symmetric free entropy, its saddle points, their stability and their densities."""

"""The replica-symmetric saddle points: their curves, the choice among them, and their stability."""

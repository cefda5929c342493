"""Pure samplers: message passing, the localization loop, and diagnostics."""

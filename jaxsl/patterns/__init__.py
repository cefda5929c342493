"""The patterns on the device, as a map from weights to fields, and tests of their entries."""

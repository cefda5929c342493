"""Pure samplers behind one protocol, and the judging of their samples."""

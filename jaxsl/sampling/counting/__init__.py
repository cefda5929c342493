"""log Z of one instance, by draws that are led from a known measure to the model's."""

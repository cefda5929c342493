"""log Z of one instance, by a population that is led from a known measure to the model's."""

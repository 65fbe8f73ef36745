"""Works back from the observed outputs of a model to its draws, and adds up their densities."""

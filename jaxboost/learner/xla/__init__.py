"""The vectorised learner: JAX programs of fixed shape, for accelerators."""

"""A model in forms that run without this package. Each module imports its own optional dependency."""

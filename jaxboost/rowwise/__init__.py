"""Compile a JAX function of one row into one vectorised loop over rows. It knows no loss.

XLA makes a loop for each output and each reduction, and vectorises along a row's few entries. Here every entry of a
row is a vector with a lane per row, so the whole function is straight-line code. docs/architecture.md has the limits.
"""

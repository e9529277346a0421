"""A fitted model: trees as arrays, prediction, explanation and the file format."""

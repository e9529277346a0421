"""The boosting loop, and `train` and `cv` around it."""

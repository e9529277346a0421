"""Bins and derivatives in, one tree out. Learners know no loss."""

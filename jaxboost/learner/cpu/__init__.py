"""The compiled learner. `learner.CpuLearner` is its one entry point, and docs/learners.md is the map."""

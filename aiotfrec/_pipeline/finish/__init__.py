"""The last stages: cutting batches, padding them, and the caller's transform."""

"""The source stage, which reads verified records and puts them in their final order."""

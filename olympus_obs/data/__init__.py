"""Data loaders and random generators, and putting them back where they were."""

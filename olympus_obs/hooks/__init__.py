"""What an observer is written against: its base class, the batch, and the view of the run."""

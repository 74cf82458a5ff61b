"""What a run remembers, apart from all input and output. Only this package changes it."""

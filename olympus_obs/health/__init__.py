"""Finding the mistakes that let a loop run and learn the wrong thing."""

"""`olympus-obs sweep`: many runs of one script. The sweep's own process imports no torch."""

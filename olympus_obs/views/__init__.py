"""Tables, plots and the HTML report of stored runs. Nothing here imports torch."""

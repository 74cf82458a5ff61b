"""The bus: it turns the calls of a loop into calls of hooks. It knows no built-in."""

"""The only code that patches torch or hooks into it."""

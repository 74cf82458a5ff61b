"""Seeing what a user's model or loss does in a call. Nothing stays installed afterwards."""

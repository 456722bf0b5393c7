"""Strict stand-ins for hosted providers, written from their documented behaviour."""

"""Layers, and how they compose."""

"""Models: the innermost handlers. No SDK is imported until one is used."""

"""Ready-made policies, each written against the public API of `pipeline` alone."""

"""Records what each layer of a run did. Drawing it is for `pipeline.explore`."""

"""The parts of `cassette`: how a request is written down, and the file."""

"""What a host is written on."""

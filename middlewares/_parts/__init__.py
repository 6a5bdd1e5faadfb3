"""What the policies are made of. Nothing here is public."""

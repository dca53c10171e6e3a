"""What the vendor adapters share. They never import each other."""

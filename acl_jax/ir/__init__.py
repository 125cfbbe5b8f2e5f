"""What `graph` and `regions` share: reading a jaxpr, primitive tables, folding and dead code."""

"""What every operator gets: a primitive, JAX's transformations, sharding and a back end."""

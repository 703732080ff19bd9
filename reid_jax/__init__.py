"""Person re-identification in JAX and Flax."""

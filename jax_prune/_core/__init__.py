"""The only code that touches JAX's extension API."""

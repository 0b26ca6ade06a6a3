"""The bundled plugins. Each folder has its own entry point and uses the public API only."""

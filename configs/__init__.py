"""The YAML presets, and the typed schema that reads them."""

"""The backends, one module or package each. They are imported when first considered, and never import each other."""

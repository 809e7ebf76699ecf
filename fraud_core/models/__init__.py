"""The model contract, the catalog, and one file or folder a family."""

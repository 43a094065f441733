"""From files to transitions: the catalog, downloads, layouts, checks, Minari and generated data."""

"""Other libraries' plug-in points, filled with the public calls."""

"""Other libraries' interfaces, as thin adapters over jitkern's calls."""

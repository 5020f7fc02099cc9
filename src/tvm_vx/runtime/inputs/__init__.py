"""Users' arrays and photos as samples."""

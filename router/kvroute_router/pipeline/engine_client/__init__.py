"""HTTP to outside engines."""

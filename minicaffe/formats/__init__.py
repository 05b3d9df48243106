"""Files to messages and arrays, and back."""

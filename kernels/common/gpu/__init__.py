"""What any GPU kernel may need."""

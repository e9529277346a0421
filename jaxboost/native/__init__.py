"""What kernels need to call each other, and to share work among threads, without returning to Python."""

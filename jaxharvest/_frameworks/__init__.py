"""What each neural network library needs. Its module is imported only if that library is."""

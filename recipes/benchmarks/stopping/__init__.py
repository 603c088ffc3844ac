"""Compare stopping rules by the test accuracy and loss of the weights that each one keeps."""

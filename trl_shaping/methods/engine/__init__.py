"""What runs the methods on a batch. The methods themselves are in the folder above."""

"""The reference interpreter: runs IR on NumPy arrays. Its results define what a kernel means."""

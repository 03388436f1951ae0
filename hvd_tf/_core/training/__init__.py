"""The rules of training that every framework shares."""

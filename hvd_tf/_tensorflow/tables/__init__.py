"""Embedding tables of which each rank holds a block of rows. docs/tables.md is their manual."""

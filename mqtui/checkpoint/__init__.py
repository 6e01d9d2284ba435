"""A checkpoint as its headers describe it: files, tensors, modules, roles and stored schemes."""

"""A colour shortlist, and then a Siamese network (arXiv:2005.03293)."""

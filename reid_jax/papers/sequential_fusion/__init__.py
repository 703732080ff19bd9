"""Navaneet et al. (arXiv:1807.07295): its studies and published figures."""

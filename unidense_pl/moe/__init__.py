"""Mixture-of-experts layers. They hold experts; which router chooses among them is an input."""

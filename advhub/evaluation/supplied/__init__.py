"""Adversarial images that another tool crafted: matches them with the clean images, and checks them."""
